// One agent's part in a turn: what it said and called, with subagents folded into their calls.

import { h } from "./dom.js";
import { causesView } from "./failure.js";
import { count, duration, moment, spent, visible } from "./format.js";
import { badge, clipped, dot, fields, fold } from "./parts.js";
import { state, toggle } from "./state.js";
import { actionsView } from "./workflow.js";

const PREVIEW = 160; // characters
const FIRST_CALLS = 20; // of one step

/** `before(step)` gives what goes ahead of each step, and then of the one that is streaming. */
export function runView(turn, run, before = () => null) {
  if (run.actions) return [before(0), workflowView(turn, run), stepsView(turn, run, () => null)];
  return stepsView(turn, run, before);
}

function workflowView(turn, run) {
  const key = `${run.key} agents`;
  const latest = run.runs.length > FIRST_CALLS ? `, of which the last ${FIRST_CALLS} are shown` : "";
  const label = `Asked ${count(run.runs.length, "agent")}${latest}`;
  const agents = () => run.runs.slice(-FIRST_CALLS).map((each) => subagentView(turn, each));
  return [actionsView(turn, run), run.runs.length > 0 && fold("", key, label, agents)];
}

function stepsView(turn, run, before) {
  let steps = 0;
  const items = run.items.map((item) => {
    if (item.type === "note") return noteView(item);
    const step = steps++;
    return [before(step), stepView(turn, item, `${run.key} ${step}`)];
  });
  const { text, thinking } = run.draft;
  const key = `${run.key} ${steps} 0`;
  const isAtWork = turn.state === "running" && run.status === "running";
  const isWriting = isAtWork && !run.openCalls.size && !run.actions;
  const isLate = Boolean(text) && turn.joinedAfter(run.asked);
  const marks = { "data-live": isWriting, "data-late": isLate };
  return [
    items,
    before(steps),
    thinking && partView(turn, { type: "thinking", text: thinking }, key),
    (text || isWriting) && h("p.text.draft", marks, text),
  ];
}

function stepView(turn, { parts, calls }, key) {
  const folded = new Set(state.unfolded.has(key) ? [] : calls.slice(FIRST_CALLS));
  const shown = parts.filter((part) => !folded.has(part));
  const failed = calls.filter((call) => call.result?.is_error).length;
  const label = `Show all ${count(calls.length, "call")} (${failed} failed)`;
  return [
    shown.map((part, n) => partView(turn, part, `${key} ${n}`)),
    folded.size > 0 && h("button.link", { onclick: () => toggle(key) }, label),
  ];
}

function noteView({ text, error }) {
  return [h("p.note", null, text), error && causesView(error)];
}

export function partView(turn, part, key) {
  if (part.type === "tool_call") return callView(turn, part);
  if (part.type === "file") return h("p.note", null, `File: ${part.name ?? part.media_type}`);
  const text = () => h("p.text", null, clipped(`${key} all`, part.text));
  if (part.type !== "thinking") return part.text && text();
  return part.text && fold(".thinking", key, "Thinking", text);
}

function isAsking(call) {
  if (call.result) return false;
  if (call.approval && state.approvals.some(({ id }) => id === call.approval.id)) return true;
  return [...call.items, ...call.runs.flatMap(callsOf)].some(isAsking);
}

const callsOf = (run) => run.runs?.flatMap(callsOf) ?? run.items.flatMap((item) => item.calls ?? []);

function statusOf(call) {
  if (call.result) return call.result.is_error ? "failed" : "done";
  if (isAsking(call)) return "approval";
  if (call.isWaiting) return "waiting";
  return call.start ? "running" : "queued";
}

function previewOf(given) {
  const values = Object.values(given);
  if (values.length === 1 && typeof values[0] === "string") return values[0].slice(0, PREVIEW);
  const pairs = Object.entries(given).map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
  return pairs.join(", ").slice(0, PREVIEW);
}

function callView(turn, call) {
  const status = statusOf(call);
  const seconds = turn.isTimed && call.start && turn.timeOf(call.end) - turn.timeOf(call.start);
  const summary = [
    dot(status),
    h("code.name", null, call.name),
    call.runs.length > 0 && h("span.tally", null, "agent"),
    h("span.preview", null, previewOf(call.arguments)),
    call.decision && h("span.muted.decider", null, verdictOf(call.decision)),
    status !== "done" && badge(status),
    seconds > 0 && h("span.muted", null, duration(seconds)),
  ];
  return fold(".call", call.id, summary, () => callBody(turn, call));
}

function verdictOf({ allowed, arguments: edited, by }) {
  const verdict = allowed ? (edited ? "edited and approved" : "approved") : "denied";
  return by ? `${verdict} by ${visible(by)}` : verdict;
}

function decisionView(id, decision) {
  const { decided_at: at, reason, arguments: edited } = decision;
  const told = { decision: `${verdictOf(decision)}, ${moment(Date.parse(at) / 1000)}` };
  return fields(`${id} decision`, { ...told, ...(reason && { reason }), ...(edited && { edited }) });
}

function callBody(turn, { id, arguments: given, decision, progress, result, runs, items }) {
  const isEcho = runs.length === 1 && !result?.is_error; // the subagent's last words are the result
  const content = result && !isEcho && { [result.is_error ? "error" : "result"]: result.content };
  return [
    fields(id, given),
    decision && decisionView(id, decision),
    items.map((item) => callView(turn, item)),
    runs.map((run) => subagentView(turn, run)),
    !result && progress !== undefined && fields(`${id} so far`, { progress }),
    content && h("div.result", { "data-error": result.is_error }, fields(`${id} end`, content)),
    result?.files?.map((file) => partView(turn, file)),
  ];
}

function subagentView(turn, run) {
  const usage = h("span.muted", null, spent(run.total ?? run.usage));
  const heading = h("header", null, h("strong", null, run.name), badge(run.status), usage);
  return h("section.subagent", { key: run.key }, heading, runView(turn, run));
}
