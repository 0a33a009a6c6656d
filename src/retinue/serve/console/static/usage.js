// Sums of tokens, requests and dollars.

export const NO_USAGE = {
  input_tokens: 0,
  output_tokens: 0,
  cache_read_tokens: 0,
  reasoning_tokens: 0,
  requests: 0,
  usd: null,
};

export function add(a, b) {
  const sum = Object.keys(NO_USAGE).map((name) => {
    return [name, a[name] == null && b[name] == null ? null : (a[name] ?? 0) + (b[name] ?? 0)];
  });
  return Object.fromEntries(sum);
}
