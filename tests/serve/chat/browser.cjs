// The real npm clients, driven by one JSON command a line. Each gets one line back.
const { HttpAgent } = require("@ag-ui/client");
const lines = require("node:readline").createInterface({ input: process.stdin });

const tabs = new Map();
let warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));

async function runAgent({ tab, url, headers, threadId, code, say, stopAt, parameters }) {
  if (!tabs.has(tab)) tabs.set(tab, new HttpAgent({ url, headers, threadId }));
  const agent = tabs.get(tab);
  if (code) new Function("agent", code)(agent);
  if (say) agent.addMessage({ role: "user", ...say });
  const events = [];
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === stopAt) agent.abortRun();
  };
  const error = await agent.runAgent(parameters, { onEvent }).then(() => null, String);
  return { events, error, messages: agent.messages, interrupts: agent.pendingInterrupts };
}

// A command's code has the page's properties as its variables.
async function usePage({ tab, page, options, code, until }) {
  if (!tabs.has(tab)) tabs.set(tab, await require("./pages.cjs")[page](options));
  const scope = tabs.get(tab);
  const evaluate = (body) => new Function("page", `with (page) return (async () => {${body}})()`)(scope);
  const deadline = Date.now() + 30_000;
  try {
    await evaluate(code);
    do {
      if (Date.now() > deadline) throw new Error(`Never: ${until} in ${JSON.stringify(scope.state())}`);
      await new Promise((resolve) => setTimeout(resolve, 10));
    } while (!(await evaluate(`return ${until}`)));
    return { ...scope.state(), failure: null };
  } catch (error) {
    return { failure: String(error) };
  }
}

(async () => {
  for await (const line of lines) {
    const command = JSON.parse(line);
    warnings = [];
    const seen = await (command.page ? usePage : runAgent)(command);
    console.log(JSON.stringify({ ...seen, warnings }));
  }
})();
