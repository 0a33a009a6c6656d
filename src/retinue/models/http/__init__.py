"""The one HTTP transport: addresses, keys, connections, limits and retries."""
