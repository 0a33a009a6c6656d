// What a turn has spent, in all and by agent.

import { h } from "./dom.js";
import { dollars, number, tokens } from "./format.js";
import { figure } from "./parts.js";
import { add, NO_USAGE } from "./usage.js";

export function costView({ usage, runs }) {
  const { input_tokens, output_tokens, cache_read_tokens, reasoning_tokens } = usage;
  const ofWhich = (value, what) => (value ? ` (${number(value)} ${what})` : "");
  const split = [
    `${number(input_tokens)} in${ofWhich(cache_read_tokens, "cached")}`,
    `${number(output_tokens)} out${ofWhich(reasoning_tokens, "reasoning")}`,
  ];
  const byAgent = Map.groupBy(runs.values(), (run) => run.name.replace(/#\d+$/, ""));
  const rows = [...byAgent].map(([name, copies]) => [
    copies.length > 1 ? `${name} ×${number(copies.length)}` : name,
    copies.map((run) => run.usage).reduce(add, NO_USAGE),
  ]);
  return [
    h("h3", null, "Tokens and cost", h("span.muted", null, split.join(" · "))),
    h(
      "dl.figures",
      null,
      figure("Cost", dollars(usage) || (usage.requests ? "No price" : "–")),
      figure("Tokens", number(tokens(usage))),
      figure("Requests", number(usage.requests)),
    ),
    rows.length > 1 && table("Agent", rows),
    Object.keys(usage.by_model ?? {}).length > 1 && table("Model", Object.entries(usage.by_model)),
  ];
}

function table(subject, rows) {
  const line = (cell, values) => h("tr", null, values.map((value) => h(cell, null, value)));
  const cells = (usage) => [number(usage.requests), number(tokens(usage)), dollars(usage) || "–"];
  return h(
    "table",
    null,
    h("thead", null, line("th", [subject, "Requests", "Tokens", "Cost"])),
    h("tbody", null, rows.map(([name, usage]) => line("td", [name, ...cells(usage)]))),
  );
}
