// A turn's requests and tool calls as bars on one axis, each subagent's under its call.

import { h } from "./dom.js";
import { duration, number } from "./format.js";
import { state, toggle } from "./state.js";

const FIRST_ROWS = 20;

function* spansOfRun(run, depth) {
  if (run.actions) {
    for (const asked of run.runs) {
      yield { label: asked.name, sort: "agent", depth, start: asked.start, end: asked.end };
      yield* spansOfRun(asked, depth + 1);
    }
    return; // A workflow has no model, and its actions have their times in the conversation.
  }
  for (const step of run.items.filter(({ type }) => type === "step")) {
    yield { label: "model", sort: "model", depth, start: step.start, end: step.end };
    for (const call of step.calls) yield* spansOfCall(call, depth);
  }
  const isCutShort = run.status !== "done" && !run.openCalls.size && run.asked;
  // No event marks a request's start, so a fatal error must not be taken for one that was cut.
  const isAfterFailure = run.end && run.items.at(-1)?.calls?.some((c) => c.result?.is_error);
  if (isCutShort && !isAfterFailure) {
    yield { label: "model", sort: "model", depth, start: run.asked, end: run.end };
  }
}

function* spansOfCall(call, depth) {
  const { runs, items, approval, result, start, end } = call;
  if (approval) {
    yield { label: "approval", sort: "approval", depth, start: approval.start, end: start ?? end };
  }
  if (!start) return;
  const ordinary = runs.length ? "agent" : "tool";
  const sort = result?.is_error ? "failed" : ordinary;
  yield { label: runs.length === 1 ? runs[0].name : call.name, sort, depth, start, end };
  for (const item of items) yield* spansOfCall(item, depth + 1);
  for (const run of runs) yield* spansOfRun(run, depth + 1);
}

export function timelineView(turn) {
  const { top } = turn.story;
  const spans = [...spansOfRun(top, 0)];
  const last = top.end ?? (turn.state === "running" ? null : turn.story.events);
  const began = turn.timeOf(1);
  const length = Math.max(turn.timeOf(last) - began, 0.001);
  const percent = (seconds) => `${(100 * seconds) / length}%`;
  const key = `timeline ${turn.handle}`;
  const shown = state.unfolded.has(key) ? spans : spans.slice(0, FIRST_ROWS);
  const rows = shown.map(({ label, sort, depth, start, end }) => {
    const from = turn.timeOf(start);
    const seconds = Math.max(turn.timeOf(end ?? last) - from, 0);
    const style = { left: percent(from - began), width: percent(seconds) };
    return h(
      "li",
      { "data-sort": sort },
      h("span.label", { title: label, style: { paddingLeft: `${depth * 10}px` } }, label),
      h("span.track", null, h("span.span", { style })),
      h("span.took", null, duration(seconds)),
    );
  });
  const all = `Show all ${number(spans.length)} rows`;
  return [
    h("h3", null, "Timeline", h("span.muted", null, duration(length))),
    h("ol.timeline", { "aria-label": "Timeline" }, rows),
    shown.length < spans.length && h("button.link", { onclick: () => toggle(key) }, all),
  ];
}
