// The actions of a workflow's run. There may be a million, so only a few are drawn.

import { act, exactly, tell } from "./actions.js";
import { h } from "./dom.js";
import { causesView } from "./failure.js";
import { count, duration, moment, number, visible } from "./format.js";
import { badge, dot, fields, fold } from "./parts.js";
import { state } from "./state.js";

const MOST = 25; // in each state
const STATES = ["done", "running", "waiting", "failed", "unknown", "cancelled"];

const seconds = (time) => Date.parse(time) / 1000;

export function actionsView(turn, run) {
  // Those of a long run take a while to arrive, and what has come so far is not how it stands.
  const { size } = run.actions;
  if (run.actions === turn.story.top.actions && size + MOST < turn.stored.actions) {
    return h("p.note", null, `Reading its actions: ${number(size)} of ${number(turn.stored.actions)}`);
  }
  const all = [...run.actions.values()];
  const byState = Map.groupBy(all, (action) => action.state);
  const states = STATES.filter((each) => byState.has(each));
  const chosen = new Set(states.flatMap((each) => byState.get(each).slice(-MOST)));
  const shown = all.filter((action) => chosen.has(action));
  shown.sort((a, b) => seconds(a.started_at) - seconds(b.started_at));
  const tally = states.map((each) => `${number(byState.get(each).length)} ${each}`).join(", ");
  const rest = shown.length < all.length && ` The last ${MOST} in each state are shown.`;
  return [
    h("p.note", null, `${count(all.length, "action")}: ${tally}.`, rest),
    shown.map((action) => actionView(turn, run, action)),
    run.skipped && h("p.note", null, visible(run.skipped)),
  ];
}

function actionView(turn, run, action) {
  const { name, kind, state: status, attempts, started_at: start, ended_at: end } = action;
  const key = `${run.key} action ${name}`;
  const summary = [
    dot(status),
    h("code.name", null, visible(name)),
    h("span.tally", null, kind),
    h("span.preview", null, visible(previewOf(action))),
    attempts > 1 && h("span.muted", null, `attempt ${number(attempts)}`),
    status !== "done" && badge(status),
    end && h("span.muted", null, duration(seconds(end) - seconds(start))),
  ];
  return fold(".call", key, summary, () => actionBody(turn, key, action));
}

function previewOf({ state: status, kind, signal, until, error }) {
  if (status !== "waiting") return error?.message ?? "";
  const what = kind === "run" ? "Waits to try again" : kind === "sleep" ? "Sleeps" : "Waits";
  const parts = [what, signal && `for the signal "${signal}"`, until && `until ${moment(seconds(until))}`];
  return parts.filter(Boolean).join(" ");
}

function actionBody(turn, key, action) {
  const { state: status, kind, signal, result, error } = action;
  const hasResult = status === "done" && kind !== "sleep" && kind !== "map";
  const isOpen = turn.state === "running" && status === "waiting";
  return [
    fields(key, { started: moment(seconds(action.started_at)), ...(hasResult && { result }) }),
    error && causesView(error),
    isOpen && signal && !state.conversation.isElsewhere && signalForm(signal),
  ];
}

// A text keeps its key until it is delivered, so to send it again after a lost answer is safe.
let undelivered = null;

function signalForm(name) {
  const { address } = state.conversation;
  const onsubmit = async (event) => {
    event.preventDefault();
    const field = event.target.querySelector("input");
    let value;
    try {
      value = JSON.parse(field.value, exactly);
    } catch {
      return tell('Write the value as JSON, such as true, 12, "text" or null.', true);
    }
    const about = JSON.stringify([address, name, field.value]);
    const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
    if (undelivered?.about !== about) undelivered = { about, key };
    if (!(await act(`agents/${address}/signals`, { name, value, key: undelivered.key }))) return;
    [undelivered, field.value] = [null, ""];
    tell("The run has the signal.");
  };
  const label = "Value, as JSON";
  return h(
    "form.signal",
    { onsubmit },
    h("input", { "data-guarded": "", "aria-label": label, placeholder: label }),
    h("button.primary", { "data-guarded": "" }, "Signal"),
  );
}
