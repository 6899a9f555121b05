// See mcp_stdio_client.py.
import { Client, StreamableHTTPClientTransport, isCurrent } from "./mcp_sdk.mjs";

const [url, mode, root, calls] = process.argv.slice(2);
const types = isCurrent || (await import("@modelcontextprotocol/sdk/types.js"));
const capabilities = { roots: {}, sampling: {}, elicitation: {} };
const client = new Client({ name: "test", version: "1" }, { capabilities, versionNegotiation: { mode } });
const sample = { role: "assistant", model: "test", content: { type: "text", text: "my sample" } };
for (const [method, schema, result] of [
  ["roots/list", types.ListRootsRequestSchema, { roots: [{ uri: root }] }],
  ["sampling/createMessage", types.CreateMessageRequestSchema, sample],
  ["elicitation/create", types.ElicitRequestSchema, { action: "accept", content: { name: "my name" } }],
])
  client.setRequestHandler(schema ?? method, () => result);

await client.connect(new StreamableHTTPClientTransport(new URL(url)));
await client.listTools();
const seen = { progress: [] };
const options = { onprogress: ({ progress }) => seen.progress.push(progress) };
for (const [name, values] of Object.entries(JSON.parse(calls))) {
  const result = await client.callTool({ name, arguments: values }, ...(isCurrent ? [options] : [undefined, options]));
  seen[name] = result.content.map((part) => part.text).join(" ");
}
await client.close();
console.log(JSON.stringify(seen));
