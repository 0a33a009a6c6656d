// Keeps the tree, the list of conversations and what waits fresh, through any outage.

import { get } from "./api.js";
import { nodesOf, targetOf } from "./nodes.js";
import { addressOf, changed, isOpen, state } from "./state.js";
import { token } from "./token.js";

const POLL_MILLISECONDS = 1000;
const SHORT_LIST = 100; // conversations
const POLLS_PER_WHOLE_LIST = 10;
const OVERLAP_MICROSECONDS = 5e6; // a change is stored a little after its time was taken
const MOST_WAITING = 100; // in one list
const MOST_PEERS = 5;
let polls = 0;
let wake = () => {};
let isWanted = false;

export function pollNow() {
  isWanted = true;
  wake();
}

export async function pollForEver() {
  document.addEventListener("visibilitychange", pollNow);
  for (;;) {
    isWanted = false;
    if (token() !== null) await poll();
    if (isWanted) continue;
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, POLL_MILLISECONDS * (document.hidden ? 10 : 1));
    });
  }
}

/** Of a long list, most polls ask only for what has changed. That leaves out deletions. */
function listQuery() {
  const isDue = polls++ % POLLS_PER_WHOLE_LIST === 0 || state.link !== "live" || document.hidden;
  if (isDue || state.listed.size <= SHORT_LIST) return "";
  const newest = [...state.listed.values()].reduce((time, { since }) => Math.max(time, since), 0);
  return `?after=${Math.max(0, newest - OVERLAP_MICROSECONDS)}`;
}

/** The oldest entries. If there are more, those that hold up the open conversation are added. */
async function readWaiting(route) {
  const read = (filter) => get(`${route}?${new URLSearchParams({ ...filter, limit })}`);
  const limit = MOST_WAITING + 1;
  const oldest = await read();
  const hasMore = oldest.length > MOST_WAITING;
  const own = await Promise.all(hasMore ? heldUpBy(state.conversation).map(read) : []);
  const all = [...oldest.slice(0, MOST_WAITING), ...own.flat()];
  const byId = new Map(all.map((each) => [each.id ?? each.call_id, each]));
  return { hasMore, entries: [...byId].map(([id, each]) => ({ ...each, id })) };
}

/** A conversation, and the peers that are at work for it. */
function heldUpBy(conversation) {
  if (!conversation) return [];
  const runs = conversation.turns.flatMap((turn) => [...turn.story.runs.values()]);
  const peers = runs.filter(({ name, status }) => status === "running" && name !== conversation.name);
  const targets = peers.map(({ name }) => targetOf(name)).filter((each) => each?.kind && each.id);
  return [{ kind: conversation.kind, id: conversation.id }, ...targets.slice(0, MOST_PEERS)];
}

async function poll() {
  const used = token();
  try {
    const query = listQuery();
    const [tree, agents, approvals, calls] = await Promise.all([
      ...["tree", `console/api/agents${query}`].map(get),
      ...["approvals", "waiting"].map(readWaiting),
    ]);
    if (token() !== used) return; // it was refused meanwhile
    const listed = new Set([...approvals.entries, ...calls.entries].map(({ id }) => id));
    for (const [id, { isTaken }] of state.decisions) {
      if (isTaken && !listed.has(id)) state.decisions.delete(id);
    }
    state.kinds = agents.kinds;
    if (!query) state.listed = new Map();
    for (const each of agents.conversations) state.listed.set(addressOf(each), each);
    state.approvals = approvals.entries.filter(isOpen);
    state.calls = calls.entries.filter(isOpen);
    state.hasMore = { approvals: approvals.hasMore, calls: calls.hasMore };
    state.nodes = nodesOf(tree, state.kinds, [...state.listed.values()], state.approvals);
    state.link = "live";
    state.conversation?.keepUp();
  } catch {
    if (token() !== null) state.link = "reconnecting";
  }
  changed();
}
