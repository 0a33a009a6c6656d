// The supervision tree. Only the rows in view are in the page, so its size hardly matters.

import { byId, h, render } from "./dom.js";
import { count, number } from "./format.js";
import { choose } from "./navigation.js";
import { dot, empty } from "./parts.js";
import { drawNow, state } from "./state.js";

const ROW = 30; // pixels, as in tree.css
const SPARE_ROWS = 8;

const tree = byId("tree");
const filter = byId("filter");
const closed = new Set();
let rows = [];
let cursor = null; // the key of the row that the arrow keys move from

function rowsOf(nodes, words, parent) {
  return nodes.flatMap((node, index) => {
    const text = `${node.name ?? node.label} ${node.state ?? ""}`.toLowerCase();
    const isMatch = words.every((word) => text.includes(word));
    const row = { node, parent, level: (parent?.level ?? 0) + 1, index, of: nodes.length };
    const isOpen = words.length > 0 || !closed.has(node.key);
    const below = isOpen ? rowsOf(node.children, words, row) : [];
    return isMatch || below.length ? [Object.assign(row, { isOpen, isMatch }), ...below] : [];
  });
}

export function drawTree() {
  rows = rowsOf(state.nodes, filter.value.toLowerCase().split(" ").filter(Boolean));
  const first = Math.max(0, Math.floor(tree.scrollTop / ROW) - SPARE_ROWS);
  const last = first + Math.ceil(innerHeight / ROW) + 2 * SPARE_ROWS;
  const shown = rows.map((row, at) => {
    return ((at >= first && at < last) || row.node.key === cursor) && rowView(row, at);
  });
  const style = { height: `${rows.length * ROW}px` };
  render(tree, h("div.rows", { style, role: "none" }, shown), !rows.length && nothing());
  const at = rows.findIndex((row) => row.node.key === cursor);
  tree.setAttribute("aria-activedescendant", at < 0 ? "" : `row-${at}`);
}

function nothing() {
  if (filter.value) return empty("No match", "Open reaches any conversation by its id.");
  return state.link === "live" && empty("No agents", "This server hosts and runs nothing yet.");
}

function rowView({ node, level, index, of, isOpen }, at) {
  const hasChildren = node.children.length > 0;
  const props = {
    key: node.key,
    id: `row-${at}`,
    role: "treeitem",
    title: node.name,
    style: { top: `${at * ROW}px`, paddingLeft: `${level * 14 - 12}px` },
    "aria-level": level,
    "aria-posinset": index + 1,
    "aria-setsize": of,
    "aria-expanded": hasChildren ? isOpen : null,
    "aria-selected": node.key === (state.conversation?.address ?? state.actor),
    "data-cursor": node.key === cursor,
    "data-kind": node.kind,
    onclick: (event) => {
      cursor = node.key;
      if (event.target.matches(".twist") && hasChildren) setOpen(node, !isOpen);
      else choose(node);
    },
  };
  const isKind = node.kind !== undefined;
  return h(
    "div.row",
    props,
    h("span.twist", null, hasChildren && h("span.chevron")),
    !isKind && dot(node.state),
    h("span.label", null, node.label),
    node.restarts > 0 && h("span.tally.warn", null, count(node.restarts, "restart")),
    node.queued > 0 && h("span.tally", null, `${number(node.queued)} queued`),
    isKind && h("span.state", null, number(node.children.length)),
    !isKind && h("span.state", { "data-state": node.state }, node.state),
  );
}

function setOpen(node, isOpen) {
  if (isOpen) closed.delete(node.key);
  else closed.add(node.key);
  drawNow();
}

function moveTo(at) {
  at = Math.max(0, Math.min(at, rows.length - 1));
  cursor = rows[at]?.node.key;
  drawTree();
  byId(`row-${at}`)?.scrollIntoView({ block: "nearest" });
}

tree.onkeydown = (event) => {
  const at = rows.findIndex((row) => row.node.key === cursor);
  const row = rows[at];
  const page = Math.floor(tree.clientHeight / ROW);
  const canClose = row?.isOpen && row.node.children.length > 0;
  const action = {
    ArrowDown: () => moveTo(at + 1),
    ArrowUp: () => moveTo(at - 1),
    PageDown: () => moveTo(at + page),
    PageUp: () => moveTo(at - page),
    Home: () => moveTo(0),
    End: () => moveTo(Infinity),
    ArrowRight: () => (row && !row.isOpen ? setOpen(row.node, true) : moveTo(at + 1)),
    ArrowLeft: () => (canClose ? setOpen(row.node, false) : moveTo(rows.indexOf(row?.parent))),
    Enter: () => row && choose(row.node),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
};

tree.onfocus = () => {
  if (tree.matches(":focus-visible") && !rows.some((row) => row.node.key === cursor)) moveTo(0);
};
tree.onscroll = drawTree;

filter.oninput = () => {
  tree.scrollTop = 0;
  drawTree();
};

filter.onkeydown = (event) => {
  if (event.key !== "ArrowDown" && event.key !== "Enter") return;
  event.preventDefault();
  moveTo(rows.findIndex((row) => row.isMatch));
  tree.focus();
};
