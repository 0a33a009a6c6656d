"""OpenAI's Agents SDK, and its plain client."""

from tests.benchmarks.peers.frameworks.base import STREAM_WORKLOADS, Peer
from tests.benchmarks.peers.sandbox import API_KEY
from tests.benchmarks.peers.script import PROMPT, trailing


class OpenAIAgents(Peer):
    packages = ("openai-agents", "openai")
    imports = "import agents"

    def __init__(self):
        super().__init__()
        import agents

        agents.set_tracing_disabled(True)
        self.lib = agents
        self.tool = agents.function_tool
        self.config = agents.RunConfig(tracing_disabled=True)

    def model(self, script):
        from openai.types import responses as wire

        lib, sleep = self.lib, self.sleep

        class Scripted(lib.Model):
            async def get_response(self, system_instructions, input, *args, **kwargs):
                items = trailing(input, lambda item: item.get("type") == "function_call_output")
                reply = await script.reply([item["output"] for item in items], sleep)
                if isinstance(reply, str):
                    text = wire.ResponseOutputText(type="output_text", text=reply, annotations=[])
                    output = [
                        wire.ResponseOutputMessage(
                            id="m", type="message", role="assistant", status="completed",
                            content=[text],
                        )
                    ]  # fmt: skip
                else:
                    output = [
                        wire.ResponseFunctionToolCall(
                            type="function_call", call_id=call_id, name=name, arguments=args
                        )
                        for call_id, name, args in reply
                    ]
                return lib.ModelResponse(output=output, usage=lib.Usage(), response_id=None)

            def stream_response(self, *args, **kwargs):
                raise NotImplementedError

        return Scripted()

    def agent(self, model, tools):
        return self.lib.Agent(name="bench", model=model, tools=tools)

    def share(self, agent):
        # Concurrent runs of one Agent object each scan all the others, which is quadratic.
        return agent.clone()

    async def run(self, agent, prompt):
        result = await self.lib.Runner.run(agent, prompt, max_turns=1000, run_config=self.config)
        return result.final_output

    def http_agent(self, url):
        from openai import AsyncOpenAI

        client = AsyncOpenAI(base_url=url, api_key=API_KEY)
        return self.agent(self.lib.OpenAIChatCompletionsModel("mock", client), [])

    async def stream(self, agent, deliver):
        run = self.lib.Runner.run_streamed(agent, PROMPT, run_config=self.config)
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("output_text.delta"):
                deliver(event.data.delta)


class OpenAISDK(Peer):
    """Not an agent framework: the client underneath all four LLM peers."""

    packages = ("openai",)
    imports = "from openai import AsyncOpenAI"
    workloads = (*STREAM_WORKLOADS, "import")

    def http_agent(self, url):
        from openai import AsyncOpenAI

        return AsyncOpenAI(base_url=url, api_key=API_KEY)

    async def stream(self, client, deliver):
        messages = [{"role": "user", "content": PROMPT}]
        chunks = await client.chat.completions.create(model="mock", messages=messages, stream=True)
        async for chunk in chunks:
            if chunk.choices and chunk.choices[0].delta.content:
                deliver(chunk.choices[0].delta.content)
