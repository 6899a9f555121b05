// An MCP server with a tool for each kind of result: `tools_mcp.mjs PORT`.
import { randomUUID } from "node:crypto";
import express from "express";
import { z } from "zod";

const isCurrent = process.env.SDK_MAJOR === "current";
const previous = (name) => import(`@modelcontextprotocol/sdk/server/${name}.js`);
const sdk = isCurrent
  ? { ...(await import("@modelcontextprotocol/server")), ...(await import("@modelcontextprotocol/node")) }
  : { ...(await previous("mcp")), ...(await previous("streamableHttp")) };
const text = (text) => ({ content: [{ type: "text", text }] });
const [log, servers] = [[], []];
let hasGrown = false;

function makeServer() {
  const server = new sdk.McpServer({ name: "tools", version: "1" }, { instructions: "Does sums" });
  const sum = {
    description: "Adds two numbers",
    inputSchema: z.object({ a: z.int(), b: z.int() }),
    outputSchema: z.object({ sum: z.int() }),
    annotations: { readOnlyHint: true },
  };
  server.registerTool("add", sum, ({ a, b }) => {
    log.push("add");
    return { ...text(String(a + b)), structuredContent: { sum: a + b } };
  });
  const inputSchema = z.object({ text: z.string().meta({ "x-mcp-header": "Text" }) });
  server.registerTool("shout", { inputSchema }, (input) => text(input.text.toUpperCase()));
  server.registerTool("draw", {}, () => ({ content: [{ type: "image", data: "AAAA", mimeType: "image/png" }] }));
  server.registerTool("fail", {}, () => Promise.reject(new Error("no funds")));
  server.registerTool("count", {}, async (context) => {
    const { progressToken } = (context.mcpReq ?? context)._meta;
    for (const progress of progressToken === undefined ? [] : [1, 2]) {
      const params = { progressToken, progress, total: 2, message: `step ${progress}` };
      await (context.mcpReq?.notify ?? context.sendNotification)({ method: "notifications/progress", params });
    }
    return text("counted");
  });
  server.registerTool("hang", {}, async (context) => {
    log.push("hanging");
    await new Promise((resolve) => (context.mcpReq ?? context).signal.addEventListener("abort", resolve));
    log.push("cancelled");
    return text("");
  });
  server.registerTool("history", {}, () => text(log.join(" ")));
  server.registerTool("session", {}, (context) => text(context.sessionId ?? "none"));
  const addGrown = (server) => server.registerTool("grown", {}, () => text("new"));
  server.registerTool("grow", {}, () => {
    hasGrown = true;
    if (isCurrent) stateless.notify.toolsChanged();
    else servers.forEach(addGrown);
    return text("grown");
  });
  if (hasGrown) addGrown(server);
  return server;
}

const stateless = isCurrent && sdk.createMcpHandler(makeServer);
const sessions = new Map();
express()
  .use(express.json())
  .all("/mcp", async (request, response) => {
    if (isCurrent) return sdk.toNodeHandler(stateless)(request, response, request.body);
    let transport = sessions.get(request.get("mcp-session-id"));
    if (request.body?.method === "initialize") {
      const onsessioninitialized = (id) => sessions.set(id, transport);
      transport = new sdk.StreamableHTTPServerTransport({ sessionIdGenerator: randomUUID, onsessioninitialized });
      servers.push(makeServer());
      await servers.at(-1).connect(transport);
    }
    if (transport) return transport.handleRequest(request, response, request.body);
    // As the SDK's own examples answer.
    response.status(400).json({ jsonrpc: "2.0", error: { code: -32000, message: "No valid session" }, id: null });
  })
  .listen(Number(process.argv[2]), "127.0.0.1");
