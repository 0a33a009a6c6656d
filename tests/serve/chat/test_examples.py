"""The manual's React examples run as written."""

import pytest
import trio

from retinue import AbortError, ModelFailure, ask_user, tool
from retinue.testing import call
from tests.manual.kit import block
from tests.serve.chat.kit import DEFER, host, results_in, stored_texts

WRITE = call("write_file", path="note", content="7")


def writing(written):
    @tool(approval=True, approver="user")
    async def write_file(path: str, content: str) -> None:
        written.append(path)

    return write_file


async def test_the_ai_sdks_page_approves_after_a_reload_and_stops(s, open_page):
    async def hang() -> None:
        started.set()
        await trio.sleep_forever()

    started, jsx = trio.Event(), block("chat.md", "jsx", "useChat")
    host(s, [WRITE, ["Saved.", call("hang")]], tools=[writing(written := []), hang], hooks=DEFER)
    await (await open_page("example", jsx=jsx))("type('Save it.')", until="button('Allow')")
    page = await open_page("example", jsx=jsx)
    await page(until="button('Allow') && !button('Stop')")
    seen = await page("press('Allow')", until="text().includes('Saved.')")
    assert (written, seen.text.count("Save it.")) == (["note"], 1)
    await started.wait()
    handle = await s.address("lead", "t").steer("Any news?")
    await page("press('Stop')", until="!button('Stop')")
    with trio.fail_after(60), pytest.raises(AbortError, match="the user stopped it"):
        await handle.result()


async def test_the_ai_sdks_page_retries_and_regenerates(s, open_page):
    host(s, [ModelFailure("Down.", retryable=True), "One.", "Two."])
    page = await open_page("example", jsx=block("chat.md", "jsx", "useChat"))
    await page("type('Go.')", until="button('Retry')")
    await page("press('Retry')", until="button('Regenerate')")
    seen = await page("press('Regenerate')", until="text().includes('Two.') && !button('Stop')")
    assert "One." not in seen.text
    assert await stored_texts(s.address("lead", "t")) == ["Go.", "Two."]


async def test_the_ai_sdks_page_runs_its_tool_and_answers_questions(s, open_page):
    colour = call("ask_user", question="Which colour?", choices=["Red", "Blue"])
    host(
        s,
        [call("get_time_zone"), colour, call("ask_user", question="Why?"), "Done."],
        tools=[ask_user()],
    )
    page = await open_page("example", jsx=block("chat.md", "jsx", "useChat"))
    await page("type('Go.')", until="button('Blue') && !button('Stop')")
    await page("press('Blue')", until="text().includes('Why?') && !button('Stop')")
    await page("type('It is calm.')", until="text().includes('Done.')")
    zone, *answers = await results_in(s)
    assert (zone.isprintable(), " " in zone, answers) == (True, False, ["Blue", "It is calm."])


@pytest.mark.parametrize(("label", "paths"), [("Allow", ["note"]), ("Deny", [])])
async def test_copilotkits_card_decides(s, open_page, label, paths):
    host(s, [WRITE, "Done."], tools=[writing(written := [])], hooks=DEFER)
    jsx = block("chat.md", "jsx", "useHumanInTheLoop")
    page = await open_page("copilotKit", humanInTheLoop="write_file", jsx=jsx)
    await page("say('Save it.')", until=f"button('{label}')")
    assert ((await page(f"press('{label}')", until="done")).errors, written) == ([], paths)
