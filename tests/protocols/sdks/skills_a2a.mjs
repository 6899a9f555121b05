// An A2A agent that does what its message says, at each `PORT,BINDING,stream|poll` of its arguments.
import { randomUUID } from "node:crypto";
import { setTimeout } from "node:timers/promises";
import * as a2a from "@a2a-js/sdk";
import * as server from "@a2a-js/sdk/server";
import { UserBuilder, agentCardHandler, jsonRpcHandler, restHandler } from "@a2a-js/sdk/server/express";
import express from "express";

const isCurrent = process.env.SDK_MAJOR === "current";
const part = (kind, value) => ({ kind, [kind]: value });
const [url, type] = ["https://example.com/a.png", "image/png"];
const link = isCurrent ? { url, mediaType: type } : part("file", { uri: url, mimeType: type });
const saying = (text) => ({
  messageId: randomUUID(),
  role: isCurrent ? "ROLE_AGENT" : "agent",
  parts: [part("text", text)],
});
const status = (state, text) => ({
  state: isCurrent ? `TASK_STATE_${state.toUpperCase().replace("-", "_")}` : state,
  message: text && { kind: "message", ...saying(text) },
});
const EVENTS = {
  task: ["task", "Task"],
  message: ["message", "Message"],
  "status-update": ["statusUpdate", "TaskStatusUpdateEvent"],
  "artifact-update": ["artifactUpdate", "TaskArtifactUpdateEvent"],
};

function publish(bus, kind, event) {
  const [wrapper, type] = EVENTS[kind];
  bus.publish(isCurrent ? server.AgentEvent[wrapper](a2a[type].fromJSON(event)) : { kind, ...event });
}

function executor() {
  const [log, contexts] = [[], new Map()];
  const update = (bus, taskId, state, text) => {
    const final = state !== "working";
    publish(bus, "status-update", { taskId, contextId: contexts.get(taskId), status: status(state, text), final });
    if (final) bus.finished();
  };
  return {
    async execute({ taskId, contextId, userMessage, task }, bus) {
      const message = isCurrent ? a2a.Message.toJSON(userMessage) : userMessage;
      const [{ text, data }] = message.parts;
      if (text === "history") {
        publish(bus, "message", saying(log.join(" ") || "none"));
        return bus.finished();
      }
      contexts.set(taskId, contextId);
      // A task that is continued is first published as it was.
      const known = task && (isCurrent ? a2a.Task.toJSON(task) : task);
      publish(bus, "task", known ?? { id: taskId, contextId, status: status("submitted") });
      if (text === "ask") return update(bus, taskId, "input-required", "Which one?");
      if (text === "fail") return update(bus, taskId, "failed", "no funds");
      if (text === "reject") return update(bus, taskId, "rejected", "no funds");
      update(bus, taskId, "working", "thinking");
      if (text === "hang") {
        log.push("hanging");
        await new Promise(() => {});
      }
      await setTimeout(50);
      const add = (parts, append) =>
        publish(bus, "artifact-update", {
          taskId,
          contextId,
          append,
          artifact: { artifactId: "a", name: "result", parts },
        });
      if (data) {
        add([part("data", { got: data }), link], false);
      } else {
        add([part("text", { context: contextId, skill: message.metadata?.skill }[text] ?? text.toUpperCase())], false);
        add([part("text", "!")], true);
      }
      update(bus, taskId, "completed");
    },
    async cancelTask(taskId, bus) {
      log.push("cancelled");
      update(bus, taskId, "canceled");
    },
  };
}

for (const [port, binding, manner] of process.argv.slice(2).map((argument) => argument.split(","))) {
  const url = `http://127.0.0.1:${port}/api`;
  const common = {
    name: "a",
    description: "Obeys",
    version: "1",
    skills: [{ id: "shout", name: "Shout", description: "Shouts", tags: ["text"], examples: ["hi"] }],
    capabilities: { streaming: manner === "stream" },
  };
  const supportedInterfaces = [{ url, protocolBinding: binding, protocolVersion: "1.0" }];
  const card = isCurrent
    ? a2a.AgentCard.fromJSON({ ...common, supportedInterfaces })
    : { ...common, url, preferredTransport: binding };
  const requestHandler = new server.DefaultRequestHandler(card, new server.InMemoryTaskStore(), executor());
  const options = { requestHandler, userBuilder: UserBuilder.noAuthentication };
  express()
    .use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }))
    .use("/api", binding === "JSONRPC" ? jsonRpcHandler(options) : restHandler(options))
    .listen(Number(port), "127.0.0.1");
}
