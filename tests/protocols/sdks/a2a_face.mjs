// Uses faces in each binding, and prints what it saw. Usage: a2a_face.mjs '[[URL, SKILL, PAYLOAD], …]' HOOK
import { randomUUID } from "node:crypto";
import * as a2a from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } from "@a2a-js/sdk/client";

const isCurrent = process.env.SDK_MAJOR === "current";
const [calls, hook] = process.argv.slice(2);
const plain = (task) => (isCurrent ? a2a.Task.toJSON(task) : task);

function request(skill, data) {
  const message = { messageId: randomUUID(), metadata: { skill } };
  return isCurrent
    ? a2a.SendMessageRequest.fromJSON({ message: { ...message, role: 1, parts: [{ data }] } })
    : { message: { ...message, kind: "message", role: "user", parts: [{ kind: "data", data }] } };
}

async function use(client, skill, data) {
  const done = plain(await client.sendMessage(request(skill, data)));
  const streamed = [];
  for await (const event of client.sendMessageStream(request(skill, data))) {
    const { status } = isCurrent ? Object.values(a2a.StreamResponse.toJSON(event))[0] : event;
    if (status) streamed.push(status.state);
  }
  const waiting = plain(await client.sendMessage(request("unknown", data)));
  const push = { id: "p", url: hook };
  await (isCurrent
    ? client.createTaskPushNotificationConfig(a2a.TaskPushNotificationConfig.fromJSON({ taskId: done.id, ...push }))
    : client.setTaskPushNotificationConfig({ taskId: done.id, pushNotificationConfig: push }));
  const cancelled = plain(await client.cancelTask({ id: waiting.id }));
  return {
    states: [done.status.state, streamed[0], streamed.at(-1), waiting.status.state, cancelled.status.state],
    parts: plain(await client.getTask({ id: done.id })).artifacts[0].parts,
    missing: await client.getTask({ id: "missing" }).catch((error) => `${error.name}: ${error.message}`),
  };
}

const results = [];
for (const [url, ...call] of JSON.parse(calls)) {
  for (const transport of [new JsonRpcTransportFactory(), new RestTransportFactory()]) {
    results.push(await use(await new ClientFactory({ transports: [transport] }).createFromUrl(url), ...call));
  }
}
console.log(JSON.stringify(results));
