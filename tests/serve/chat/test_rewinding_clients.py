"""The real clients regenerate and edit, and then show what is stored and what the model sees."""

import json

import pytest
import trio

from retinue import File, Message, Supervisor, Text
from tests.serve.chat.kit import DEFER, host, numbering, paying, refunding, stored_texts
from tests.serve.kit import serving

ABC = "for (const text of 'ABC') await chat.sendMessage({text})"


def texts(seen):
    """What a page of either protocol shows."""
    if seen.messages and "parts" in seen.messages[0]:
        return [p["text"] for m in seen.messages for p in m["parts"] if p["type"] == "text"]
    return [m["content"] for m in seen.messages if m.get("content") and m["role"] != "tool"]


async def check(address, seen, expected):
    assert not (getattr(seen, "error", None) or getattr(seen, "errors", None))
    assert " | ".join(texts(seen)) == expected
    assert await stored_texts(address) == texts(seen)


def keep(count):
    return f"agent.setMessages(agent.messages.slice(0, {count}))"


def change(position, text):
    changed = f"{{...agent.messages[{position}], content: '{text}'}}"
    return f"agent.setMessages([...agent.messages.slice(0, {position}), {changed}])"


@pytest.fixture
def address(s):
    return s.address("lead", "t")


async def seed(s, origin):
    """Three turns that no page sent."""
    address = s.address("lead", "t")
    source = s.address("lead", "source") if origin == "fork" else address
    for text in "ABC":
        await source.ask(text)
    if origin == "fork":
        await source.fork("t")
    elif origin == "import":
        await address.reset(await address.history())


@pytest.mark.parametrize(
    ("origin", "last_only"),
    [("page", False), ("page", True), ("store", True), ("fork", False), ("import", False)],
)
async def test_the_ai_sdk_regenerates_and_edits(s, address, open_page, origin, last_only):
    host(s, numbering())
    if origin != "page":
        await seed(s, origin)
    page = await open_page("useChat", load=origin != "page", lastOnly=last_only)
    await page(ABC if origin == "page" else "", until="idle")
    for code, expected in [
        ("regenerate()", "A | A 1 | B | B 2 | C | C 4"),
        ("regenerate()", "A | A 1 | B | B 2 | C | C 5"),
        ("regenerate({messageId: chat.messages[3].id})", "A | A 1 | B | B 6"),
        ("sendMessage({text: 'D'})", "A | A 1 | B | B 6 | D | D 7"),
        ("sendMessage({text: 'E', messageId: chat.messages[2].id})", "A | A 1 | E | E 8"),
        ("regenerate({messageId: chat.messages[2].id})", "A | A 1 | E | E 9"),
        ("sendMessage({text: 'F', messageId: chat.messages[0].id})", "F | F 10"),
        ("regenerate()", "F | F 11"),
    ]:
        await check(address, await page(f"await chat.{code}"), expected)
    if origin == "fork":
        assert len(await s.address("lead", "source").turns()) == 3


@pytest.mark.parametrize("load", [False, True])
async def test_the_ai_sdk_edits_by_setting_its_messages(s, address, open_page, load):
    host(s, numbering())
    page = await open_page("useChat")
    await page(ABC)
    page = await open_page("useChat", load=True) if load else page
    cut = "chat.setMessages((all) => all.slice(0, 2)); await chat.sendMessage({text: 'D'})"
    await check(address, await page(cut), "A | A 1 | D | D 4")
    first = "{...all[0], parts: [{type: 'text', text: 'E'}]}"
    edited = await page(f"chat.setMessages((all) => [{first}]); await chat.regenerate()")
    await check(address, edited, "E | E 5")


async def test_a_page_takes_its_own_messages_to_a_fork(s, address, open_page):
    host(s, numbering())
    messages = (await (await open_page("useChat"))(ABC)).messages
    fork, page = await address.fork("u"), await open_page("useChat", thread="u")
    await page(f"chat.setMessages({json.dumps(messages)})", until="shows('C 3')")
    seen = await page("await chat.regenerate({messageId: chat.messages[3].id})")
    await check(fork, seen, "A | A 1 | B | B 4")
    assert len(await address.turns()) == 3


async def test_a_stale_tab_of_the_ai_sdk_removes_nothing(s, address, open_page):
    host(s, numbering())
    await seed(s, "store")
    stale, other = await open_page("useChat", load=True), await open_page("useChat", load=True)
    await other("await chat.sendMessage({text: 'D'})")
    await address.ask("E")
    await stale("await chat.sendMessage({text: 'F'})")
    before = await stored_texts(address)
    assert before[::2] == list("ABCDEF")
    for code in [
        "chat.setMessages((all) => all.slice(0, 6)); await chat.regenerate()",
        "await chat.regenerate({messageId: chat.messages[3].id})",
        "chat.setMessages((all) => all.slice(0, 2)); await chat.sendMessage({text: 'G'})",
        "await chat.sendMessage({text: 'G', messageId: chat.messages[0].id})",
    ]:
        assert "CONFLICT" in (await stale(code)).error
    assert await stored_texts(address) == before


async def test_an_approval_of_the_replaced_turn_decides_nothing(s, address, open_page):
    host(s, numbering(), tools=[refunding(paid := [])], hooks=DEFER)
    page = await open_page("useChat")
    await page("await chat.sendMessage({text: 'Pay'})", until="idle && asked.length")
    stale = await open_page("useChat", load=True)
    await stale(until="idle && asked.length")
    await page("await chat.regenerate()", until="idle && asked[0].input.order == 2")
    await stale("answer(asked[0], true)", until="chat.error")
    assert (paid, [each.arguments for each in await s.approvals()]) == ([], [{"order": 2}])
    done = await page("answer(asked[0], true)", until="idle && shows('Pay 3')")
    await check(address, done, "Pay | Pay 3")
    assert paid == [2]


async def test_a_turn_that_is_still_running_is_replaced(s, address, open_page, new_tab):
    async def refund(order: int) -> None:
        await trio.sleep_forever()

    host(s, numbering(), tools=[refund])
    page = await open_page("useChat")
    await page("chat.sendMessage({text: 'Pay'})", until="shows('tool-refund')")
    edit = "await chat.stop(); await chat.sendMessage({text: 'A', messageId: chat.messages[0].id})"
    await check(address, await page(edit), "A | A 2")

    run = new_tab(thread="u")
    await run("Pay", stop_at="TOOL_CALL_END")
    await check(s.address("lead", "u"), await run(code=change(0, "B")), "B | B 4")


async def test_regenerate_as_a_retry_repeats_no_call_and_then_regenerates(s, address, open_page):
    async def refund(order: int) -> None:
        paid.append(order)
        await go_on.wait()

    paid, go_on = [], trio.Event()
    host(s, numbering(), tools=[refund])
    page = await open_page("useChat")
    await page("chat.sendMessage({text: 'Pay'})", until="shows('tool-refund')")
    await page("await chat.stop()")
    await trio.sleep(0.1)  # The server notices that the response is lost.
    go_on.set()
    await (await s.handle((await address.turns())[0].id)).result()
    await check(address, await page("await chat.regenerate()"), "Pay | Pay 2")
    assert paid == [1]
    await check(address, await page("await chat.regenerate()"), "Pay | Pay 4")
    assert paid == [1, 3]


async def test_a_loaded_message_keeps_the_files_that_it_still_names(s, address, open_page):
    model = host(s, numbering())
    files = File(b"a", "text/plain", "a.txt"), File(b"b", "image/png")
    await address.reset(
        [Message("user", (Text("A"), *files)), Message("assistant", (Text("Seen."),))]
    )
    page = await open_page("useChat", load=True)
    await page("await chat.regenerate()")
    edit = "{text: 'B\\n[Attached: image/png]', messageId: chat.messages[0].id}"
    await page(f"await chat.sendMessage({edit}); await chat.regenerate()")
    sent = [message.parts for request in model.requests for message in request.messages]
    assert sent == [(Text("A"), *files), *[(Text("B"), files[1])] * 2]


@pytest.mark.parametrize("origin", ["page", "fork", "import"])
async def test_ag_ui_regenerates_and_edits(s, address, new_tab, origin):
    host(s, numbering())
    run = new_tab()
    if origin != "page":
        await seed(s, origin)
    for text in "ABC" if origin == "page" else [None]:
        await run(text)
    for code, say, expected in [
        (keep(5), None, "A | A 1 | B | B 2 | C | C 4"),
        (keep(3), None, "A | A 1 | B | B 5"),
        (None, "D", "A | A 1 | B | B 5 | D | D 6"),
        (change(2, "E"), None, "A | A 1 | E | E 7"),
        (keep(2), "F", "A | A 1 | F | F 8"),
        (change(0, "G"), None, "G | G 9"),
        (keep(1), None, "G | G 10"),
    ]:
        await check(address, await run(say, code=code), expected)


async def test_a_stale_tab_of_ag_ui_is_brought_up_to_date(s, address, new_tab):
    host(s, numbering())
    stale = new_tab()
    await stale("A")
    await address.ask("B")
    await check(address, await stale("C"), "A | A 1 | B | B 2 | C | C 3")
    await address.ask("D")
    refused = await stale(code=keep(3))
    assert refused.last["code"] == "CONFLICT"
    await check(address, refused, "A | A 1 | B | B 2 | C | C 3 | D | D 4")
    await check(address, await stale(code=keep(3)), "A | A 1 | B | B 5")


async def test_ag_ui_regenerates_a_turn_that_waits_for_its_user(s, new_tab):
    host(s, numbering(), tools=[refunding(paid := [])], hooks=DEFER)
    run, stale = new_tab(), new_tab()
    [first] = (await run("Pay")).interrupts
    await stale()
    again = await run(code=keep(1), resume=[{"interruptId": first["id"], "status": "cancelled"}])
    assert [each["metadata"]["arguments"] for each in again.interrupts] == [{"order": 2}]
    late = await stale(resume=[{"interruptId": first["id"], "status": "resolved", "payload": True}])
    assert (late.interrupts, paid, len(await s.approvals())) == (again.interrupts, [], 1)


async def test_copilotkit_regenerates_and_edits_after_the_handles_expired(open_page):
    async with Supervisor(retention=0.01) as s, serving(s) as server:
        host(s, numbering(), tools=[paying(paid := [])])
        address, page = s.address("lead", "t"), await open_page("copilotKit", server=server)
        await page("await say('A'); await say('Pay')")
        await trio.sleep(0.02)
        await check(address, await page(f"{keep(3)}; await run()"), "A | A 1 | Pay | Pay 5")
        await check(address, await page(f"{keep(2)}; await say('B')"), "A | A 1 | B | B 6")
        await check(address, await page(f"{keep(1)}; await run()"), "A | A 7")
    assert paid == [2, 4]
