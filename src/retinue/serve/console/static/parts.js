// Small pieces that several views share.

import { h } from "./dom.js";
import { json, number, visible } from "./format.js";
import { state, toggle } from "./state.js";

const LONG_TEXT = 20_000;

export const dot = (status) => h("span.dot", { "data-state": status });

export const badge = (status) =>
  h("span.badge", { "data-state": status }, status === "approval" ? "needs approval" : status);

export const empty = (title, ...text) =>
  h("div.empty", null, h("h3", null, title), h("p", null, text));

export const figure = (label, value) => h("div", null, h("dt", null, label), h("dd", null, value));

/** `body` is a function, so that what is folded away costs nothing. */
export function fold(selector, key, summary, body) {
  const isOpen = state.unfolded.has(key);
  const props = { "aria-expanded": isOpen, onclick: () => toggle(key) };
  return h(
    `div.fold${selector}`,
    { key },
    h("button.summary", props, h("span.chevron"), summary),
    isOpen && h("div.folded", null, body()),
  );
}

/** A megabyte of tool output would stall the page, so the rest waits for a click. */
export function clipped(key, text) {
  if (text.length <= LONG_TEXT || state.unfolded.has(key)) return text;
  const label = `Show all ${number(text.length)} characters`;
  return [text.slice(0, LONG_TEXT), h("button.link", { onclick: () => toggle(key) }, label)];
}

export function fields(key, values) {
  const rows = Object.entries(values).map(([name, value]) => {
    const text = typeof value === "string" ? visible(value) : json(value, 2);
    return [h("dt", null, visible(name)), h("dd", null, clipped(`${key} ${name}`, text))];
  });
  return rows.length > 0 && h("dl.fields", null, rows);
}
