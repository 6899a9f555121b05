// Makes thumbnails. It takes tasks through the SDK, and works on other threads so that it can always answer at once.

import { once } from "node:events";
import { Worker } from "node:worker_threads";

// Once the package is installed, this is "a2a-sidecar".
import { Agent, BusinessError } from "../../../sdk/node/src/index.js";

const agent = new Agent();

agent.handle("dispatch_task", async ({ header, payload }) => {
  if (payload?.action !== "process_image") {
    throw new BusinessError("unknown_action", "the task's action must be process_image");
  }
  // Once the task is accepted, nobody sends it again. So it first goes on disk, as a message to this agent.
  const task = { ...payload, reply_to: header.sender, request_id: header.message_id };
  await agent.sendMessage(header.recipient, "run_task", task, { header: { message_id: `${task.request_id}/run` } });
  return { status: "accepted" };
});

// Until this has returned, a crash makes the sidecar deliver the message again.
agent.handle("run_task", async ({ header: { redelivered = false }, payload: task }) => {
  console.log(`image-processor: running ${JSON.stringify(task.task_id)}, redelivered: ${redelivered}`);
  const worker = new Worker(new URL("thumbnail.mjs", import.meta.url), { workerData: task.params });
  const outcome = await once(worker, "message").then(
    ([result]) => ({ status: "completed", result, error: null }),
    (error) => ({ status: "failed", result: null, error: error.message }),
  );
  // A second run repeats this id, and the sidecar sends only the first.
  const header = { message_id: `${task.request_id}/completed`, correlation_id: task.request_id };
  await agent.sendMessage(task.reply_to, "task_completed", { task_id: task.task_id, ...outcome }, { header });
});

await agent.listen(Number(process.env.PORT));
console.log(`image-processor: ready as process ${process.pid}`);
