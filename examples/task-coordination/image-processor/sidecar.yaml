agent: agent://image-processor/v1
app: {url: "${PORT}", speaks: envelope}
actions:
  dispatch_task: {allow: [agent://task-dispatcher]}
  run_task: {allow: [agent://image-processor]}
