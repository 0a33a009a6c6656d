"""A provider that runs tools itself reports a sum over its passes, which is no context's size."""

import json

import pytest

from retinue import Agent, Limits, Supervisor
from tests.models.protocols import anthropic, chat, gemini, responses
from tests.models.protocols.every import PROTOCOLS, model_of
from tests.models.protocols.test_recordings import WIRE
from tests.support.server import Response, serve, sse

SUM = 50_000


async def reaches(protocol, response, threshold):
    """Whether the context counts as `threshold` tokens long after `response`."""
    compacted = []

    async def compactor(messages):
        compacted.append(True)
        return messages

    async with serve(response, protocol.says("Yes")) as server, Supervisor() as s:
        limits = Limits(max_context_tokens=threshold)
        agent = s.spawn(Agent(model_of(protocol, server.url), compactor=compactor, limits=limits))
        assert (await agent.ask("Search")).ok
        assert (await agent.ask("Go on")).ok
    return bool(compacted)


def claude(*blocks, **usage):
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 1000}}},
        *(
            {"type": "content_block_start", "index": index, "content_block": block}
            for index, block in enumerate([*blocks, {"type": "text", "text": "Found"}])
        ),
        {"type": "message_delta", "usage": {"input_tokens": SUM, "output_tokens": 100, **usage}},
        {"type": "message_stop"},
    ]
    return anthropic, sse(*events)


SEARCH = (
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": "x" * 8000},
)
PASSES = [
    {"type": "message", "input_tokens": 1000, "output_tokens": 50},
    {"type": "message", "input_tokens": 6000, "cache_read_input_tokens": 950, "output_tokens": 50},
    {"type": "compaction", "input_tokens": 9, "output_tokens": 9},
]


def gpt(*items):
    response = {
        "output": [*items, responses.message("Found")],
        "usage": {"input_tokens": SUM, "output_tokens": 100},
    }
    return responses, sse({"type": "response.completed", "response": response})


def google(**last):
    first = gemini.chunk({"text": "Found"}) | {"usageMetadata": {"promptTokenCount": 1000}}
    usage = {"candidatesTokenCount": 100, **last}
    return gemini, sse(first, {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})


def router(**usage):
    last = {"usage": {"prompt_tokens": SUM, "completion_tokens": 100, **usage}}
    return PROTOCOLS["chat-completions"], sse(chat.delta("stop", content="Found"), last)


CASES = {
    "claude": (claude(), SUM + 100),
    "claude-search": (claude(*SEARCH), 3100),
    "claude-passes": (claude(*SEARCH, iterations=PASSES), 7000),
    "gpt": (gpt(), SUM + 100),
    "gpt-search": (gpt({"type": "web_search_call", "id": "ws"}), 100),
    "gpt-files": (gpt({"type": "file_search_call", "id": "fs", "results": ["x" * 8000]}), 2100),
    "gemini": (google(promptTokenCount=SUM), SUM + 100),
    "gemini-search": (google(promptTokenCount=3000, toolUsePromptTokenCount=SUM), 1100),
    "router": (router(server_tool_use_details={"web_search_requests": 0}), SUM + 100),
    "router-search": (router(server_tool_use_details={"web_search_requests": 3}), 100),
}


@pytest.mark.parametrize(("reply", "size"), CASES.values(), ids=CASES)
async def test_the_size_is_what_the_next_request_carries(reply, size):
    assert [await reaches(*reply, size + more) for more in (0, 100)] == [True, False]


@pytest.mark.skipif(not WIRE.exists(), reason="../shared/wire is absent")
@pytest.mark.parametrize(
    ("case", "least", "most"),
    [
        ("anthropic/pause-turn", 50_000, 100_000),
        ("anthropic/web-search-citations", 5000, 9000),
        ("openai-responses/web-search-citations", 400, 1000),
        ("gemini/code-execution", 300, 700),
        ("gemini/search-grounding", 500, 700),
        ("chat-completions/openrouter-web-search", 50, 200),
    ],
)
async def test_a_recorded_search_is_smaller_than_its_usage(case, least, most):
    expect = json.loads((WIRE / case / "case.json").read_bytes())["expect"]
    assert expect["input_tokens"] + expect["output_tokens"] > most
    reply = PROTOCOLS[case.partition("/")[0]], Response((WIRE / case / "response.sse").read_bytes())
    assert [await reaches(*reply, size) for size in (least, most)] == [True, False]
