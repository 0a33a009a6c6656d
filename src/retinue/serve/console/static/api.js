// Requests to the server. Paths are relative, so the app may be mounted under a prefix.

import { askForToken, token } from "./token.js";

const READ_MILLISECONDS = 15_000;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function request(path, options) {
  const used = token();
  if (used === null) throw new Refused(401, "Sign in first.");
  const headers = { "Content-Type": "application/json" };
  if (used) headers.Authorization = `Bearer ${used}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  if (response.status === 401 && used === token()) {
    askForToken(used ? "The server refused that token." : "You were signed out. Sign in and reload.");
  }
  const body = await response.json().catch(() => ({}));
  throw new Refused(response.status, body.error?.message ?? `HTTP ${response.status}`);
}

export async function get(path) {
  return (await request(path, { signal: AbortSignal.timeout(READ_MILLISECONDS) })).json();
}

export async function post(path, body) {
  return (await request(path, { method: "POST", body: JSON.stringify(body) })).json();
}

/** Yields lists of `{number, data}`. An `EventSource` could not send the token as a header. */
export async function* serverSentEvents(path, signal) {
  const response = await request(path, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    rest += read.value;
    if (!read.value.includes("\n")) continue;
    const blocks = rest.split("\n\n");
    rest = blocks.pop();
    yield blocks.map(parse).filter(({ data }) => data);
  }
}

function parse(block) {
  const lines = block.split("\n");
  const field = (name) => lines.find((line) => line.startsWith(name))?.slice(name.length);
  return { number: Number(field("id:")) || null, data: JSON.parse(field("data:") ?? "null") };
}
