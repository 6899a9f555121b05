// Starts a tool's task and prints it, or prints how a task ends. Usage: face_task.mjs URL start TOOL | URL wait ID
import { TasksClientExtension } from "@modelcontextprotocol/client/ext/tasks";
import { Client, StreamableHTTPClientTransport } from "./mcp_sdk.mjs";

const [url, verb, subject] = process.argv.slice(2);
const tasks = new TasksClientExtension();
const client = new Client(
  { name: "test", version: "1" },
  { versionNegotiation: { mode: "auto" }, extensions: [tasks] },
);
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
const outcome = verb === "start" ? tasks.callTool({ name: subject, arguments: { n: 1 } }) : tasks.waitFor(subject);
console.log(JSON.stringify(await outcome));
await client.close();
