// The open conversation: which turns it has, and which of them are being read.

import { get } from "./api.js";
import { addressOf, changed, state } from "./state.js";
import { isSettled, Turn } from "./turn.js";
import { add, NO_USAGE } from "./usage.js";

const PAGE = 20; // turns
const MOST_QUEUED = 100;

export class Conversation {
  earlier = 0;
  isLoaded = false;
  problem = null;
  turns = [];
  #last = PAGE;
  #seen = null;
  #stale = null;
  #isLoading = false;
  #backlog = Promise.resolve();
  #isClosed = false;

  constructor({ kind, id }) {
    Object.assign(this, { kind, id, address: addressOf({ kind, id }) });
    this.refresh();
  }

  get listing() {
    return state.listed.get(this.address);
  }

  /** Another worker's kind can be read, but takes nothing from this server. */
  get isElsewhere() {
    return Boolean(this.listing) && !state.kinds.includes(this.kind);
  }

  get name() {
    return this.listing?.name ?? `${this.kind}/${this.id}`;
  }

  /** The listing lags, so it counts only for a running turn that the page does not reach. */
  get isRunning() {
    const isQueueAll = this.earlier > 0 && this.turns[0]?.state === "queued";
    return isQueueAll ? this.listing?.running : this.turns.some((t) => t.state === "running");
  }

  get usage() {
    return this.turns.map((turn) => turn.usage).reduce(add, NO_USAGE);
  }

  close() {
    for (const turn of this.turns) turn.close();
    this.#isClosed = true;
  }

  showEarlier() {
    this.#last += PAGE;
    this.refresh();
  }

  /** Called after each poll. The turns are read again only if the listing has changed. */
  keepUp() {
    const seen = JSON.stringify(this.listing ?? null);
    if (seen === this.#seen && !this.problem) return;
    this.#seen = seen;
    this.refresh();
  }

  /** `part` is "all", or "open" to read only from the first turn that has not ended. */
  async refresh(part = "all") {
    this.#stale = this.#stale === "all" || this.problem ? "all" : part;
    if (this.#isLoading) return;
    this.#isLoading = true;
    while (this.#stale && !this.#isClosed) {
      const loading = this.#stale === "open" ? this.#loadOpen() : this.#loadAll();
      this.#stale = null;
      this.problem = await loading.then(() => null, (error) => error);
      changed();
    }
    this.#isLoading = false;
  }

  #read(last) {
    return get(`console/api/turns/${this.address}?last=${last}`);
  }

  /** A long queue must not push the running turn off the page. */
  async #loadAll() {
    const queued = Math.min(this.listing?.queued ?? 0, MOST_QUEUED);
    const { earlier, turns } = await this.#read(this.#last + queued);
    this.#take(0, turns);
    Object.assign(this, { earlier, isLoaded: true });
  }

  async #loadOpen() {
    const first = this.turns.findIndex((turn) => !turn.stored.ended_at);
    if (first < 0) return;
    const { earlier, turns } = await this.#read(this.turns.length - first);
    const isInPlace = earlier === this.earlier + first && turns[0]?.id === this.turns[first].handle;
    if (isInPlace) this.#take(first, turns);
    else await this.#loadAll();
  }

  /** Put what the store has in place of our turns from `first` on. */
  #take(first, stored) {
    if (this.#isClosed) return;
    const old = Map.groupBy(this.turns.slice(first), (turn) => turn.handle);
    const fresh = stored.map((each) => {
      const alike = old.get(each.id) ?? [];
      const place = alike.findIndex((turn) => turn.isSameTry(each));
      const [turn] = place < 0 ? [new Turn(each.id)] : alike.splice(place, 1);
      return Object.assign(turn, { stored: each });
    });
    for (const turn of [...old.values()].flat()) turn.close();
    this.turns = [...this.turns.slice(0, first), ...fresh];
    this.#follow();
  }

  // A browser opens six connections to a server, so at most three turns are read at once: the
  // running one, the next in the queue, and one of those that have ended.
  #follow() {
    const live = this.turns.filter((turn) => !isSettled(turn.state)).slice(0, 2);
    for (const turn of live.filter((each) => !each.isFollowed)) {
      turn.isFollowed = true;
      turn.follow(() => this.refresh("open")).then(() => this.refresh("open"));
    }
    // A key that is used again after its handle has expired gives a later turn the same handle.
    const latest = new Map(this.turns.map((turn) => [turn.handle, turn]));
    for (const turn of [...latest.values()].reverse()) {
      if (turn.isFollowed || !turn.stored.ended_at || !turn.stored.started_at) continue;
      turn.isFollowed = true;
      this.#backlog = this.#backlog.then(() => turn.recall(this.address));
    }
  }
}
