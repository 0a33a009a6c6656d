// Counts, times and costs, as people read them.

export const number = (value) => value.toLocaleString("en");

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes}m ${Math.floor(seconds % 60)}s`;
  return `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

export function moment(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

/** Empty if no price is known. */
export const dollars = ({ usd }) => (usd == null ? "" : `$${usd.toFixed(usd >= 1 ? 2 : 4)}`);

export const tokens = (usage) => usage.input_tokens + usage.output_tokens;

export const spent = (usage) =>
  [count(tokens(usage), "token"), dollars(usage)].filter(Boolean).join(" · ");

/** Characters that hide or reorder text are spelt out, so one sees what one approves. */
export const visible = (text) =>
  text.replace(/[^\P{C}\n\t]/gu, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);

export const json = (value, indent) => visible(JSON.stringify(value, null, indent));
