// What an operator can do, and the notice that says how it went.

import { post, Refused } from "./api.js";
import { byId } from "./dom.js";
import { count } from "./format.js";
import { pollNow } from "./poll.js";
import { changed, state } from "./state.js";

const NOTICE_MILLISECONDS = 6000;
let hiding;

function tell(text, isBad = false) {
  byId("notice").textContent = text;
  byId("notice").dataset.bad = isBad;
  clearTimeout(hiding);
  hiding = setTimeout(() => (byId("notice").textContent = ""), NOTICE_MILLISECONDS);
}

/** The server's answer, or `null` once the operator has been told why there is none. */
export async function act(path, body) {
  byId("notice").textContent = "";
  try {
    return await post(path, body);
  } catch (error) {
    const unknown = "The server did not answer, so this may not have happened. Try again.";
    tell(error instanceof Refused ? error.message : unknown, true);
    return null;
  } finally {
    pollNow();
  }
}

export async function decide(id, allow, reason) {
  const body = reason ? { allow, reason } : { allow };
  if ((await act(`approvals/${encodeURIComponent(id)}`, body)) === null) return;
  state.approvals = state.approvals.filter((request) => request.id !== id);
  changed();
}

export function askToClear() {
  const { conversation } = state;
  if (!conversation || conversation.isElsewhere) return;
  byId("clearing-title").textContent = `Clear ${conversation.name}?`;
  byId("clearing").onsubmit = async () => {
    const answer = await act(`agents/${conversation.address}/clear`, {});
    if (answer) tell(answer.aborted ? `Aborted ${count(answer.aborted, "send")}.` : "It was idle.");
  };
  byId("clearing").showModal();
}
