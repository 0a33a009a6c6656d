"""One turn against a scripted Responses server."""

from retinue import Agent, Supervisor
from tests.models.responses.protocol import MODEL, check_request, ending, event
from tests.support.server import serve, sse

SEALED = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
SEARCH = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search"},
}


def call(n, arguments="{}"):
    ids = {"id": f"fc_{n}", "call_id": f"call_{n}"}
    return {"type": "function_call", **ids, "name": "look", "arguments": arguments}


def done(*items):
    return [event("output_item.done", output_index=n, item=item) for n, item in enumerate(items)]


def whole(*items):
    return sse(*done(*items), ending())


async def ask(*script, input="Hi", name="gpt-5", output=None, **options):
    """Returns the result, the bodies of the requests, which the SDK accepts, and the events."""
    events = []
    async with serve(*script) as server, Supervisor(on_event=events.append) as s:
        agent = s.spawn(Agent(MODEL(name, base_url=f"{server.url}/v1"), **options))
        result = await agent.ask(input, output=output)
    bodies = [request.json for request in server.requests]
    for body in bodies:
        check_request(body)
    return result, bodies, events
