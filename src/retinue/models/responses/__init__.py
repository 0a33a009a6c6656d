"""OpenAI's Responses protocol, used without any state on the server."""
