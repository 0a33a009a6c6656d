"""`ask_user` and `Later` behind the official MCP client, in both eras of the protocol."""

import pytest
import trio
from mcp import types

from retinue import Limits, ask_user
from retinue.testing import call
from tests.serve import crew
from tests.serve.test_mcp import connected, host, pytestmark  # noqa: F401
from tests.serve.users import site


@pytest.fixture(params=["auto", "legacy"])
def mode(request):
    return request.param


def asks_twice(request):
    answers = [result.content for message in request.messages for result in message.results]
    if len(answers) < 2:
        return call("ask_user", question=f"Colour {len(answers) + 1}?", choices=["red", "green"])
    return " / ".join(answers)


async def test_the_person_answers_a_form_or_declines(s, mode):
    host(s, asks_twice, tools=[ask_user()], limits=Limits(max_result_chars=1000))
    forms, answers = [], ["x" * 1001, "teal", None]

    async def fill(context, form):
        forms.append(form.message)
        if answer := answers.pop(0):
            return types.ElicitResult(action="accept", content={"answer": answer})
        return types.ElicitResult(action="decline")

    async with site(s) as (_, ada, _), connected(ada, mode, elicitation_callback=fill) as mcp:
        answer = (await mcp.call_tool("lead", {"message": "Paint."})).structured_content
    assert answer["response"] == "teal / The user chose not to answer."
    assert (forms[0], forms[2]) == ("Colour 1?\n- red\n- green", "Colour 2?\n- red\n- green")
    assert "1,001 characters" in forms[1]
    assert len(await s.address("lead", f"ada/{answer['conversation']}").turns()) == 1


async def test_a_question_that_is_answered_elsewhere_ends_the_call(s, client):
    host(s, asks_twice, tools=[ask_user()])

    async def ignore(context, form):
        await s.resolve((await s.waiting())[0].call_id, "elsewhere")
        await trio.sleep_forever()

    async with connected(client, "legacy", elicitation_callback=ignore) as mcp:
        result = await mcp.call_tool("lead", {"message": "Paint."})
    assert result.structured_content["response"] == "elsewhere / elsewhere"


async def test_without_forms_and_for_any_other_later_progress_gives_the_id(s, client, mode):
    script = [call("ask_user", question="A secret?"), call("sign"), "Done."]
    host(s, script, tools=[ask_user(), crew.sign])
    news = []

    async def note(progress, total, message):
        news.append(message)
        if "waits for the result" in message:
            value = "Yes." if "ask_user" in message else {"signed": True}
            assert await s.resolve(message.rpartition(" ")[2], value)

    async with connected(client, mode) as mcp:
        result = await mcp.call_tool("lead", {"message": "Go."}, progress_callback=note)
    assert (result.structured_content["response"], "secret" in str(news)) == ("Done.", False)


async def test_anothers_state_answers_nothing(s):
    host(s, asks_twice, tools=[ask_user()])
    options = {"elicitation_callback": print}
    async with site(s) as (_, ada, bob), connected(ada, "auto", **options) as hers:
        paint = "lead", {"message": "Paint."}
        asked = await hers.session.call_tool(*paint, allow_input_required=True)
        reply = types.ElicitResult(action="accept", content={"answer": "black"})
        replies = dict.fromkeys(asked.input_requests, reply)
        async with connected(bob, "auto", **options) as his:
            got = await his.call_tool(
                *paint, input_responses=replies, request_state=asked.request_state
            )
    assert got.content[0].text.startswith("NOT_FOUND")
    assert [each.call_id for each in await s.waiting()] == list(replies)
