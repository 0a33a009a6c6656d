// The top of the page: totals, the state of the link, and the tabs of a narrow window.

import { countElsewhere, tally } from "./approvals.js";
import { byId, h, render } from "./dom.js";
import { count, number } from "./format.js";
import { showPane } from "./navigation.js";
import { dot } from "./parts.js";
import { state } from "./state.js";

export function drawHeader() {
  const hosted = state.nodes.flatMap((node) => (node.kind === undefined ? [] : node.children));
  const [running, errors] = ["running", "error"].map((wanted) => {
    return hosted.filter((node) => node.state === wanted).length;
  });
  const queued = state.nodes.reduce((sum, node) => sum + node.queued, 0);
  const asking = state.approvals.length;
  const totals = [
    h("span", null, count(hosted.length, "conversation")),
    h("span", null, dot("running"), `${number(running)} running`),
    h("span", null, dot("queued"), `${number(queued)} queued`),
    errors > 0 && h("span", null, dot("error"), count(errors, "error")),
    asking > 0 && h("span", null, dot("approval"), `${tally("approvals")} to approve`),
    state.calls.length > 0 && h("span", null, dot("waiting"), `${tally("calls")} waiting`),
  ];
  render(byId("totals"), state.nodes.length > 0 && totals);
  render(byId("link"), dot(state.link), state.link);
  const elsewhere = countElsewhere();
  render(
    byId("panes"),
    tab("agents", "Agents"),
    tab("conversation", "Conversation"),
    tab("details", "Details", elsewhere > 0 && h("span.tally.warn", null, number(elsewhere))),
  );
  document.body.dataset.link = state.link;
  document.title = asking ? `(${tally("approvals")}) Retinue` : "Retinue";
}

function tab(pane, ...label) {
  const isCurrent = document.body.dataset.pane === pane;
  return h("button", { "aria-current": isCurrent, onclick: () => showPane(pane) }, label);
}
