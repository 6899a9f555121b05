// Like mcp_stdio.py. With the argument `reject`, the current major version refuses the handshake.
import { z } from "zod";

const isCurrent = process.env.SDK_MAJOR === "current";
const parts = isCurrent ? ["server", "server/stdio"] : ["sdk/server/mcp.js", "sdk/server/stdio.js"];
const sdk = Object.assign({}, ...(await Promise.all(parts.map((part) => import(`@modelcontextprotocol/${part}`)))));
const text = (text) => ({ content: [{ type: "text", text }] });

function makeServer() {
  const server = new sdk.McpServer({ name: "steps", version: "1" });
  server.registerTool("echo", { inputSchema: z.object({ message: z.string() }) }, ({ message }) =>
    text(`Echo: ${message}`),
  );
  const inputSchema = z.object({ steps: z.number() });
  server.registerTool("trigger-long-running-operation", { inputSchema }, async ({ steps }, context) => {
    const { _meta, notify = context.sendNotification } = context.mcpReq ?? context;
    for (let progress = 1; progress <= steps; progress++)
      await notify({ method: "notifications/progress", params: { progressToken: _meta.progressToken, progress } });
    return text("completed");
  });
  server.registerTool("get-roots-list", {}, (context) => {
    const answer = context.mcpReq.inputResponses?.roots;
    return answer
      ? text(answer.roots[0].uri)
      : sdk.inputRequired({ inputRequests: { roots: { method: "roots/list" } } });
  });
  return server;
}

if (isCurrent) sdk.serveStdio(makeServer, { legacy: process.argv[2] ?? "serve" });
else await makeServer().connect(new sdk.StdioServerTransport());
