// React pages that use the clients' hooks as their manuals do, rendered without a DOM.
const { createElement: h, useEffect, useState } = require("react");
const { create } = require("react-test-renderer");

const plainFetch = fetch;
console.error = () => {}; // The clients log each error that a test provokes.
globalThis.IS_REACT_NATIVE_TEST_ENVIRONMENT = true;

// This gives the page's text, and a way to press its buttons.
async function mounted(App) {
  let tree;
  await new Promise((resolve) => {
    tree = create(h(() => (useEffect(() => void resolve(), []), h(App))));
  });
  const button = (label) => tree.root.findAllByType("button").find((b) => b.children[0] === label);
  const press = (label) => button(label).props.onClick();
  const type = (text) => tree.root.findByType("form").props.action(new Map([["text", text]]));
  return { button, press, type, text: () => JSON.stringify(tree.toJSON()) };
}

function compiled(jsx) {
  const options = { loader: "jsx", jsx: "automatic", format: "cjs" };
  const { code } = require("esbuild").transformSync(jsx, options);
  const load = (name) => require(name.replace(/react-core\/v2$/, "$&/headless"));
  const module = {};
  new Function("module", "require", code)(module, load);
  return module.exports;
}

// The manual's page is on the server's site, where the browser signs each request.
exports.example = async ({ url, headers, id, jsx }) => {
  globalThis.fetch = (path, request) => {
    if (!path.startsWith("/agents/")) return plainFetch(path, request);
    const signed = { ...request, headers: { ...request?.headers, ...headers } };
    return plainFetch(new URL(path.slice("/agents".length), url), signed);
  };
  const { Chat, loadMessages } = compiled(jsx);
  const messages = await loadMessages(id);
  const screen = await mounted(() => h(Chat, { id, messages }));
  return { ...screen, state: () => ({ text: screen.text() }) };
};

exports.useChat = async ({ url: api, headers, id, load, lastOnly, tools, manual }) => {
  const { useChat } = require("@ai-sdk/react");
  const ai = require("ai");
  const messages = load ? await (await fetch(`${api}/${id}/messages`, { headers })).json() : [];
  const onlyTheLast = ({ id, messages, trigger, messageId }) =>
    ({ body: { id, trigger, messageId, message: messages.at(-1) } });
  const page = {
    posts: 0,
    localCalls: 0,
    get parts() { return page.chat.messages.at(-1)?.parts ?? []; },
    get asked() { return page.parts.filter((part) => part.state === "approval-requested"); },
    get open() { return page.parts.filter((p) => p.state === "input-available" && !p.providerExecuted); },
    give: ({ toolCallId }, output) => page.chat.addToolOutput({ toolCallId, output }),
    get idle() { return ["ready", "error"].includes(page.chat.status); },
    shows: (text) => JSON.stringify(page.chat.messages).includes(text),
    answer: (part, approved, reason) =>
      page.chat.addToolApprovalResponse({ id: part.approval.id, approved, reason }),
    stopTurn: (body = {}) => fetch(`${api}/${id}/stop`, {
      method: "POST",
      headers: { ...headers, "Content-Type": "application/json" },
      body: JSON.stringify(body),
    }),
    state: () => {
      const { chat: { messages, status, error }, posts, localCalls } = page;
      return { messages, status, error: error?.message ?? null, posts, localCalls };
    },
  };
  const transport = new ai.DefaultChatTransport({
    api,
    headers,
    body: { tools },
    prepareSendMessagesRequest: lastOnly ? onlyTheLast : undefined,
    fetch: (url, request) => ((page.posts += request.method === "POST"), fetch(url, request)),
  });
  await mounted(() => {
    page.chat = useChat({
      id,
      messages,
      transport,
      resume: load,
      onToolCall: ({ toolCall: { toolCallId, toolName, input } }) => {
        page.localCalls++;
        if (manual || !tools?.[toolName]) return;
        const failed = { state: "output-error", errorText: "No such colour." };
        page.chat.addToolOutput({ toolCallId, ...(input.colour ? { output: `Now ${input.colour}.` } : failed) });
      },
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat)
        || ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
    });
    return null;
  });
  return page;
};

exports.copilotKit = async ({ url, headers, id, humanInTheLoop, interrupts, jsx, paint }) => {
  const hooks = require("@copilotkit/react-core/v2/headless");
  const { CopilotKitContext, CopilotKitCoreReact } = require("@copilotkit/react-core/v2/context");
  // CopilotKit has a copy of AG-UI's client of its own.
  const own = require("node:module").createRequire(require.resolve("@copilotkit/core"));
  const agent = new (own("@ag-ui/client").HttpAgent)({ url, headers, threadId: id });
  const copilotkit = new CopilotKitCoreReact({ agents__unsafe_dev_only: { default: agent } });
  const { z } = own("zod");
  const parameters = z.object({ order: z.number() });
  const errors = [];
  copilotkit.subscribe({ onError: ({ error }) => void errors.push(error.message) });
  const page = {
    agent,
    cards: {},
    painted: [],
    form: null,
    get card() { return Object.values(page.cards).find((card) => card.respond); },
    get done() { return !agent.isRunning && agent.messages.at(-1)?.content === "Done."; },
    run: () => copilotkit.runAgent({ agent }),
    say: (content) => (agent.addMessage({ id: crypto.randomUUID(), role: "user", content }), page.run()),
    state: () => ({ messages: agent.messages, errors, card: page.card ?? null, painted: page.painted }),
  };

  function Approval() {
    const render = (props) => ((page.cards[props.toolCallId] = props), null);
    hooks.useHumanInTheLoop({ name: humanInTheLoop, parameters, render }, []);
    return null;
  }
  function Paint() {
    const handler = async ({ colour }) => {
      page.painted.push(colour);
      if (!colour) throw new Error("No such colour.");
      return `Now ${colour}.`;
    };
    const parameters = z.object({ colour: z.string() });
    hooks.useFrontendTool({ name: "paint", description: "Paints.", parameters, handler, ...paint }, []);
    return null;
  }
  function Interrupts() {
    const form = hooks.useInterrupt({ renderInChat: false, render: (props) => h("form", props) });
    page.form = form?.props ?? null;
    return null;
  }
  function Calls() {
    const { messages } = hooks.useAgent().agent;
    const render = hooks.useRenderToolCall();
    const resultOf = (call) => messages.find((message) => message.toolCallId === call.id);
    const calls = messages.flatMap((message) => message.toolCalls ?? []);
    return calls
      .filter((call) => call.function.name === humanInTheLoop)
      .map((toolCall) => render({ toolCall, toolMessage: resultOf(toolCall) }));
  }
  // This stands in for CopilotKitProvider, which needs a DOM and hundreds of packages.
  const Approving = jsx ? compiled(jsx).ApproveWrites : Approval;
  const screen = await mounted(() => {
    const [executing, setExecuting] = useState([]);
    useEffect(() => copilotkit.subscribe({
      onToolExecutionStart: ({ toolCallId }) => setExecuting([toolCallId]),
      onToolExecutionEnd: () => setExecuting([]),
    }).unsubscribe, []);
    const value = { copilotkit, executingToolCallIds: new Set(executing) };
    const children = [humanInTheLoop && h(Approving), interrupts && h(Interrupts), paint && h(Paint), h(Calls)];
    return h(CopilotKitContext.Provider, { value }, ...children);
  });
  return Object.assign(page, screen);
};
