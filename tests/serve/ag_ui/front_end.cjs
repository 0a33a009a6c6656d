// npm's AG-UI client, driven by one JSON command a line. Each gets one line back.
const { HttpAgent } = require("@ag-ui/client");
const lines = require("node:readline").createInterface({ input: process.stdin });

const agents = new Map();
let warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));

async function run({ tab, url, headers, threadId, say, stopAt, parameters }) {
  if (!agents.has(tab)) agents.set(tab, new HttpAgent({ url, headers, threadId }));
  const agent = agents.get(tab);
  if (say) agent.addMessage({ role: "user", ...say });
  const events = [];
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === stopAt) agent.abortRun();
  };
  warnings = [];
  const error = await agent.runAgent(parameters, { onEvent }).then(() => null, String);
  return { events, error, warnings, messages: agent.messages, interrupts: agent.pendingInterrupts };
}

(async () => {
  for await (const line of lines) console.log(JSON.stringify(await run(JSON.parse(line))));
})();
