"""pydantic-ai."""

from tests.benchmarks.peers.frameworks.base import Peer
from tests.benchmarks.peers.sandbox import API_KEY
from tests.benchmarks.peers.script import PROMPT


class PydanticAI(Peer):
    packages = ("pydantic-ai-slim", "openai")
    imports = "import pydantic_ai, pydantic_ai.models.openai, pydantic_ai.providers.openai"

    def __init__(self):
        super().__init__()
        import pydantic_ai

        self.lib = pydantic_ai
        self.tool = pydantic_ai.Tool
        self.limits = pydantic_ai.UsageLimits(request_limit=None)

    def model(self, script):
        from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel
        from pydantic_ai.usage import RequestUsage

        async def respond(messages, _info):
            results = [p.content for p in messages[-1].parts if p.part_kind == "tool-return"]
            reply = await script.reply(results, self.sleep)
            if isinstance(reply, str):
                parts = [TextPart(reply)]
            else:
                parts = [ToolCallPart(name, args, call_id) for call_id, name, args in reply]
            # Without usage, FunctionModel estimates it over the whole history on every step.
            return ModelResponse(parts, usage=RequestUsage(input_tokens=1, output_tokens=1))

        return FunctionModel(respond)

    def agent(self, model, tools):
        return self.lib.Agent(model, tools=tools, name="bench")

    async def run(self, agent, prompt):
        return (await agent.run(prompt, usage_limits=self.limits)).output

    def http_agent(self, url):
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=url, api_key=API_KEY)
        return self.agent(OpenAIChatModel("mock", provider=provider), [])

    async def stream(self, agent, deliver):
        async with agent.run_stream_events(PROMPT) as events:
            async for event in events:
                if event.event_kind == "part_delta":
                    deliver(event.delta.content_delta)
                elif event.event_kind == "part_start" and event.part.content:
                    deliver(event.part.content)
