"""Servers that leave a model's thinking in its text."""

import json
from typing import NamedTuple

import pytest

from retinue import TextDelta, Thinking, ThinkingDelta, generate, stream
from tests.agents.kit import City, echo
from tests.models.protocols.chat import ask, call_delta, delta, model_at, says, whole
from tests.models.protocols.every import model_of
from tests.support.server import serve, sse

DRAFT, FINAL = '{"name": "Draft", "population": 1}', '{"name": "Oslo", "population": 7}'


class Seen(NamedTuple):
    answer: str
    thinking: str


async def watch(model):
    """What one turn streamed, and what it kept."""
    async with stream(model, "Hi") as handle:
        events = [event async for event in handle.events()]
        result = await handle.result()
    shown = [
        "".join(event.text for event in events if type(event) is kind)
        for kind in (TextDelta, ThinkingDelta)
    ]
    parts = result.turn.messages[-1].parts
    return Seen(*shown), Seen(
        result.unwrap(), "".join(p.text for p in parts if type(p) is Thinking)
    )


def in_pieces(text, size):
    return whole(*(delta(content=text[at : at + size]) for at in range(0, len(text), size)))


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "answer", "thinking"),
    [
        ("<think>Hm, 1 < 2.</think>\n\nYes.\n", "Yes.\n", "Hm, 1 < 2."),
        ("\n <think>A</think> <think>B </thin</think>Yes.", "Yes.", "AB </thin"),
        ("<think></think>Close with </think>.", "Close with </think>.", ""),
        ("<think>It never ends </th", "", "It never ends </th"),
        *(
            (text, text, "")
            for text in (
                "  <b>Yes</b>",
                "<thi",
                "Write <think>this</think> first.",
                "It ends with </think>, always.",
                "Use:\n```\n</think>\n```",
                'Split at "</think>".',
                '{"tag":"a</think>b"}',
            )
        ),
    ],
)
async def test_tags_at_the_start_are_thinking_however_they_are_split(text, answer, thinking, size):
    async with serve(in_pieces(text, size)) as server:
        assert await watch(model_at(server)) == (Seen(answer, thinking), Seen(answer, thinking))


async def test_every_protocol_sorts_them_and_can_go_on(protocol):
    async with serve(protocol.says(f"<think>{DRAFT}</think>\n{FINAL}")) as server:
        model = model_of(protocol, server.url)
        assert await watch(model) == (Seen(FINAL, DRAFT), Seen(FINAL, DRAFT))
        first = await generate(model, "Hi", output=City)
        await generate(model, "Again", history=first.turn.messages)
    assert first.unwrap() == City("Oslo", 7)
    protocol.check_request(server.requests[-1].json)
    sent = json.dumps(server.requests[-1].json)
    assert ("Oslo" in sent, "Draft" in sent) == (True, False)


@pytest.mark.parametrize("text", ["Hm.\n</think>\n\nYes.", "Hm.</think>Yes.", "Hm. </think>\nYes."])
async def test_a_template_may_have_opened_the_tag(text):
    sorted_out = Seen("Yes.", text.partition("<")[0])
    script = in_pieces(text, 3), in_pieces(text, 3), says("No."), says("No.")
    async with serve(*script) as server:
        model = model_at(server)
        assert (await watch(model))[1] == sorted_out
        assert await watch(model) == (sorted_out, sorted_out)  # The model has learnt it.
        assert await watch(model) == (Seen("No.", "No."), Seen("No.", ""))
        assert await watch(model) == (Seen("No.", ""), Seen("No.", ""))


async def test_a_server_that_parses_thinking_keeps_a_closing_tag_in_its_answer():
    result, _ = await ask(whole(delta(reasoning="Hm."), delta(content="The log:\n</think>\nok")))
    assert result.unwrap() == "The log:\n</think>\nok"


@pytest.mark.parametrize("opening", ["<think>", ""])
async def test_a_draft_in_thinking_that_was_cut_short_is_no_output(opening):
    cut = sse(delta("length", content=f"{opening}Perhaps\n```json\n{DRAFT}\n```\nor"), "[DONE]")
    result, _ = await ask(cut, output=City)
    assert (result.error.kind, result.error.stopped) == ("parse", "max-output")


async def test_the_thinking_before_a_call_goes_back_as_it_came():
    calls = whole(delta(content="<think>Look.</think>\n\nWait."), call_delta("echo", "{}", id="1"))
    _, requests = await ask(calls, says("Done."), tools=[echo])
    assert requests[1].json["messages"][1]["content"] == "<think>Look.</think>\n\nWait."
