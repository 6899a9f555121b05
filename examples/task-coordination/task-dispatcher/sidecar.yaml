agent: agent://task-dispatcher/v1
app: {url: "${PORT}", speaks: envelope}
inbound:
  allow: [agent://data-fetcher, agent://image-processor]
