"""LangGraph, through LangChain's `create_agent`."""

import json

from tests.benchmarks.peers.frameworks.base import Peer
from tests.benchmarks.peers.sandbox import API_KEY
from tests.benchmarks.peers.script import PROMPT, trailing


class LangGraph(Peer):
    packages = ("langgraph", "langchain", "langchain-openai")
    imports = "from langchain.agents import create_agent; from langchain_openai import ChatOpenAI"

    def __init__(self):
        super().__init__()
        from langchain.agents import create_agent
        from langchain_core.tools import tool

        self.agent = create_agent
        self.tool = tool

    def model(self, script):
        from langchain_core.language_models import BaseChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult

        sleep = self.sleep

        class Scripted(BaseChatModel):
            @property
            def _llm_type(self):
                return "scripted"

            def bind_tools(self, tools, **kwargs):
                return self

            def _generate(self, *args, **kwargs):
                raise NotImplementedError

            async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
                results = [m.content for m in trailing(messages, lambda m: m.type == "tool")]
                reply = await script.reply(results, sleep)
                if isinstance(reply, str):
                    message = AIMessage(reply)
                else:
                    calls = [{"id": i, "name": n, "args": json.loads(a)} for i, n, a in reply]
                    message = AIMessage("", tool_calls=calls)
                return ChatResult(generations=[ChatGeneration(message=message)])

        return Scripted()

    async def run(self, agent, prompt):
        return (await agent.ainvoke({"messages": [("user", prompt)]}))["messages"][-1].content

    def http_agent(self, url):
        from langchain_openai import ChatOpenAI

        model = ChatOpenAI(model="mock", base_url=url, api_key=API_KEY, use_responses_api=False)
        return self.agent(model, [])

    async def stream(self, agent, deliver):
        state = {"messages": [("user", PROMPT)]}
        async for chunk, _ in agent.astream(state, stream_mode="messages"):
            if chunk.content:
                deliver(chunk.content)
