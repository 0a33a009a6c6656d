"""A Chat Completions server on a loopback port, which answers or misbehaves as it is told."""

import json
from contextlib import asynccontextmanager, contextmanager

from retinue.models import ChatCompletions
from tests.support.server import Response, json_response, serve, sse

TOKENS = 1000

# Sent in the same event as the usage. Whoever has seen this text has been told of those tokens,
# which the server alone cannot know of a request that is cancelled.
RECEIPT = "receipt for "


class Provider:
    def __init__(self, counts):
        self._counts = counts
        self._expected = {}

    @asynccontextmanager
    async def serving(self):
        async with serve(self._answer) as self._server:
            url = f"{self._server.url}/v1"
            self.model = ChatCompletions("mock", base_url=url, api_key="", retries=1, timeout=0.25)
            yield

    @contextmanager
    def expecting(self, entry, faults, response):
        """For this long, the agent of `entry` meets `faults` and then gets `response`."""
        self._expected[entry.actor] = entry, iter(faults), response
        try:
            yield
        finally:
            del self._expected[entry.actor]

    def _answer(self, request):
        self._server.requests.clear()
        actor, prompt = request.json["messages"][0]["content"], request.json["user"]
        entry, faults, response = self._expected.get(actor, (None, None, None))
        if entry is None or entry.prompt != prompt:
            return None  # its sender has left
        fault = next(faults, None)
        self._counts[f"provider: {fault or 'answer'}"] += 1
        first = _chunk({"reasoning_content": RECEIPT + entry.prompt})
        first["usage"] = {"prompt_tokens": TOKENS, "completion_tokens": 0}
        secret = _chunk({"reasoning_content": f" {entry.secret}"})
        match fault:
            case "429" | "500":
                error = {"error": {"message": "Not now.", "type": "server_error"}}
                return json_response(int(fault), error, {"retry-after-ms": "5"})
            case "hang-up":
                return None
            case "cut" | "stall":
                return sse(first, secret, then=fault)
            case "garbage":
                return Response(sse(first).body + b'data: {"choices": \xff\x00[\n\n')
        return sse(first, secret, _chunk(_delta(response), "stop"), "[DONE]")


def _chunk(delta, finish=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def _delta(response):
    calls = [
        {"index": n, "function": {"name": part.name, "arguments": json.dumps(part.arguments)}}
        for n, part in enumerate(response.parts[1:])
    ]
    return {"tool_calls": calls} if calls else {"content": response.parts[0].text}
