"""agno."""

from tests.benchmarks.peers.frameworks.base import Peer
from tests.benchmarks.peers.sandbox import API_KEY
from tests.benchmarks.peers.script import PROMPT, trailing


class Agno(Peer):
    packages = ("agno", "openai")
    imports = "from agno.agent import Agent; from agno.models.openai import OpenAIChat"

    def __init__(self):
        super().__init__()
        from agno.agent import Agent

        self.agent_class = Agent

    def tool(self, function):
        return function

    def model(self, script):
        from agno.models.base import Model
        from agno.models.response import ModelResponse

        sleep = self.sleep

        class Scripted(Model):
            async def ainvoke(self, messages, **kwargs):
                results = [m.content for m in trailing(messages, lambda m: m.role == "tool")]
                reply = await script.reply(results, sleep)
                if isinstance(reply, str):
                    return ModelResponse(role="assistant", content=reply)
                calls = [
                    {"id": call_id, "type": "function", "function": {"name": n, "arguments": a}}
                    for call_id, n, a in reply
                ]
                return ModelResponse(role="assistant", tool_calls=calls)

            def invoke(self, *args, **kwargs):
                raise NotImplementedError

            invoke_stream = ainvoke_stream = invoke
            _parse_provider_response = _parse_provider_response_delta = invoke

        return Scripted(id="scripted")

    def agent(self, model, tools):
        return self.agent_class(model=model, tools=tools, name="bench", telemetry=False)

    async def run(self, agent, prompt):
        return (await agent.arun(prompt)).content

    def http_agent(self, url):
        from agno.models.openai import OpenAIChat

        return self.agent(OpenAIChat(id="mock", base_url=url, api_key=API_KEY), [])

    async def stream(self, agent, deliver):
        async for event in agent.arun(PROMPT, stream=True):
            if event.event == "RunContent" and event.content:
                deliver(event.content)
