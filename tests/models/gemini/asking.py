"""One turn against a scripted Gemini, with every request checked against Google's SDK."""

from retinue import Agent, Supervisor
from tests.models.gemini.protocol import MODEL, check_request, says
from tests.support.server import serve

OLD, NEW = "gemini-2.5-flash", "gemini-3-flash-preview"


async def ask(*script, model=NEW, input="Hi", output=None, retries=0, **options):
    """Returns the result, and the bodies of the requests."""
    async with serve(*script) as server, Supervisor() as s:
        agent = s.spawn(Agent(MODEL(model, base_url=server.url, retries=retries), **options))
        result = await agent.ask(input, output=output)
    bodies = [request.json for request in server.requests]
    for body in bodies:
        check_request(body)
    return result, bodies


async def body_of(**options):
    return (await ask(says("{}"), **options))[1][0]


def calls(name, signature=None, **fields):
    signed = {"thoughtSignature": signature} if signature else {}
    return {"functionCall": {"name": name, **fields}, **signed}
