// Keeps the tree, the list of conversations and the approvals fresh, through any outage.

import { get } from "./api.js";
import { nodesOf } from "./nodes.js";
import { addressOf, changed, state } from "./state.js";
import { token } from "./token.js";

const POLL_MILLISECONDS = 1000;
const SHORT_LIST = 100; // conversations
const POLLS_PER_WHOLE_LIST = 10;
const OVERLAP_MICROSECONDS = 5e6; // a change is stored a little after its time was taken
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

async function poll() {
  const used = token();
  try {
    const query = listQuery();
    const paths = ["tree", `console/api/agents${query}`, "approvals"];
    const [tree, agents, approvals] = await Promise.all(paths.map(get));
    if (token() !== used) return; // it was refused meanwhile
    for (const [id, { isTaken }] of state.decisions) {
      if (isTaken && !approvals.some((request) => request.id === id)) state.decisions.delete(id);
    }
    state.kinds = agents.kinds;
    if (!query) state.listed = new Map();
    for (const each of agents.conversations) state.listed.set(addressOf(each), each);
    state.approvals = approvals.filter(({ id }) => !state.decisions.get(id)?.isTaken);
    state.nodes = nodesOf(tree, state.kinds, [...state.listed.values()], state.approvals);
    state.link = "live";
    state.conversation?.keepUp();
  } catch {
    if (token() !== null) state.link = "reconnecting";
  }
  changed();
}
