// Takes steps with each MCP server, and prints what each gave. See face_client.py.
import { Client, StreamableHTTPClientTransport, isCurrent } from "./mcp_sdk.mjs";

const { StdioClientTransport } = await import(
  `@modelcontextprotocol/${isCurrent ? "client/stdio" : "sdk/client/stdio.js"}`
);

async function take(client, changed, verb, name, args) {
  if (verb === "call") {
    const progress = [];
    const options = { onprogress: (step) => progress.push([step.progress, step.total ?? null, step.message ?? null]) };
    const result = await client.callTool({ name, arguments: args }, ...(isCurrent ? [options] : [undefined, options]));
    return { ...result, progress };
  }
  if (verb === "change") return client.callTool({ name, arguments: {} }).then(() => changed);
  if (verb === "prompt") return (await client.getPrompt({ name })).messages;
  if (verb === "read") return (await client.readResource({ uri: name })).contents;
  return (await client[`list${verb[0].toUpperCase()}${verb.slice(1)}`]())[verb];
}

const sessions = [];
for (const [server, steps] of JSON.parse(process.argv[2])) {
  let onChanged;
  const changed = new Promise((resolve) => (onChanged = () => resolve(true)));
  const options = { versionNegotiation: { mode: "auto" }, listChanged: { tools: { onChanged } } };
  const client = new Client({ name: "test", version: "1" }, options);
  const transport = Array.isArray(server)
    ? new StdioClientTransport({ command: server[0], args: server.slice(1), env: process.env })
    : new StreamableHTTPClientTransport(new URL(server));
  await client.connect(transport);
  // The SDK drops progress that one read of stdio brings together with the result, so each message gets its own turn.
  const { onmessage } = transport;
  transport.onmessage = (...message) => setImmediate(onmessage, ...message);
  const results = [];
  for (const step of steps)
    results.push(await take(client, changed, ...step).catch((error) => ({ raised: error.message })));
  sessions.push(results);
  await client.close();
}
console.log(JSON.stringify(sessions));
