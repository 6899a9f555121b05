# There is no `app`: the agent registers its address.
agent: agent://data-fetcher/v1
actions:
  dispatch_task: {allow: [agent://task-dispatcher]}
  run_task: {allow: [agent://data-fetcher]}
