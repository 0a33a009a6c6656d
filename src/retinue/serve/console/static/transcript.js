// The middle of the page: the open conversation, or the state of an actor that has none.

import { askToClear, retry } from "./actions.js";
import { byId, h, render } from "./dom.js";
import { outcomeView } from "./failure.js";
import { count, moment, number, spent } from "./format.js";
import { showPane } from "./navigation.js";
import { walk } from "./nodes.js";
import { badge, empty, figure } from "./parts.js";
import { partView, runView } from "./run.js";
import { state } from "./state.js";
import { Story } from "./story.js";

const NEAR_THE_END = 8; // pixels

const pane = byId("transcript");
let isPinned = true; // to the end, so that new text scrolls into view
let drawn = null;

pane.onscroll = () => {
  isPinned = pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_THE_END;
};

// What is being unfolded must stay where it was clicked.
pane.addEventListener("click", ({ target }) => (isPinned &&= !target.closest("button")), true);
pane.addEventListener("click", () => pane.onscroll());

export function pinToTheEnd() {
  isPinned = true;
}

export function drawTranscript() {
  const { conversation } = state;
  const key = conversation?.address ?? state.actor;
  const node = [...walk(state.nodes)].find((each) => each.key === key);
  if (conversation !== drawn) [drawn, isPinned] = [conversation, true];
  if (conversation) {
    render(byId("heading"), heading(conversation, node));
    render(pane, turnsView(conversation));
  } else {
    render(byId("heading"), node && title(node.name, node));
    render(pane, node ? actorView(node) : welcome());
  }
  if (isPinned) pane.scrollTop = pane.scrollHeight;
}

const title = (name, node) => [h("h2", { title: name }, name), node && badge(node.state)];

function heading(conversation, node) {
  const { usage, earlier, turns } = conversation;
  const scope = earlier ? ` in the last ${count(turns.length, "turn")}` : "";
  return [
    title(conversation.name, node),
    node?.queued > 0 && h("span.tally", null, `${number(node.queued)} queued`),
    h("span.spent", null, usage.requests > 0 && spent(usage) + scope),
    !conversation.isElsewhere && h("button", { onclick: askToClear }, "Clear"),
  ];
}

function welcome() {
  const keys = ["Pick one from the tree, or press ", h("kbd", null, "o"), " to start one."];
  return empty("No conversation is open", keys);
}

function actorView({ queued, restarts, children }) {
  const figures = { Queued: queued, Restarts: restarts, Children: children.length };
  return h(
    "div.actor",
    null,
    h("dl.figures", null, Object.entries(figures).map(([name, n]) => figure(name, number(n)))),
    h("p.muted", null, "Your program spawned this. Only hosted agents have a conversation here."),
  );
}

function turnsView(conversation) {
  const { turns, earlier, isLoaded, problem } = conversation;
  const more = { onclick: () => conversation.showEarlier() };
  return [
    problem?.status > 401 && h("p.bad", null, problem.message),
    earlier > 0 && h("button.earlier", more, `Show earlier turns (${number(earlier)})`),
    turns.map((turn, n) => turnView(turn, earlier + n + 1)),
    isLoaded && !turns.length && empty("No turns yet", "Send a message to begin."),
  ];
}

function turnView(turn, ordinal) {
  const run = (turn.story.top ? turn.story : Story.fromMessages(turn.stored.messages)).top;
  const said = saidBeforeEachStep(turn);
  const before = (step) => said.get(step);
  const { usage } = turn;
  const isLast = turn === state.conversation.turns.at(-1);
  const mayRetry = isLast && turn.state === "failed" && turn.story.top;
  const again = { "data-guarded": "", onclick: () => void retry(turn) };
  const inspect = () => {
    state.turn = turn.handle;
    showPane("details");
  };
  return h(
    "article.turn",
    { key: turn.handle, "aria-label": `Turn ${ordinal}`, "data-state": turn.state },
    h(
      "header",
      null,
      h("span", null, [`Turn ${ordinal}`, turn.at && moment(turn.at)].filter(Boolean).join(" · ")),
      turn.state !== "done" && badge(run?.actions && turn.isWaiting ? "waiting" : turn.state),
      h("span.rule"),
      usage.requests > 0 && h("span", null, spent(usage)),
      turn.story.top && h("button.link", { onclick: inspect }, "Timeline"),
    ),
    run ? runView(turn, { ...run, key: ordinal }, before) : before(0),
    turn.stored.steers.map((message, n) => userView(message, `${ordinal} ${n}`, "Not yet heard")),
    turn.outcome && outcomeView(turn.outcome),
    mayRetry && h("div.actions", null, h("button", again, "Retry")),
  );
}

/** The user's messages, by how many of the agent's steps came before them. */
function saidBeforeEachStep({ handle, stored: { messages } }) {
  const said = new Map();
  let steps = 0;
  messages.forEach((message, n) => {
    if (message.role === "assistant") steps += 1;
    if (message.role !== "user") return;
    const view = userView(message, `${handle} ${n}`, n > 0 && "During the turn");
    said.set(steps, [said.get(steps), view]);
  });
  return said;
}

function userView({ parts }, key, label) {
  const views = parts.map((part, n) => partView(null, part, `said ${key} ${n}`));
  return h("div.user", null, label && h("small", null, label), views);
}
