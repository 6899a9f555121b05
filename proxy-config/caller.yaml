# yaml-language-server: $schema=schema.json
#
# An agent that only calls, with certificate files and its own rules for failure.
#   a2a-sidecar cert init pki
#   a2a-sidecar cert issue pki agent://order-processor/v1
agent: agent://order-processor/v1

identity:
  ca: pki/ca.crt
  cert: pki/order-processor-v1.crt
  key: pki/order-processor-v1.key

discovery:
  static:
    agent://inventory-cache/v1: ["192.0.2.7:15002"]
  # For every agent that is not listed above.
  dns:
    name: "{name}-{version}.agents.internal"

# The agent's proxied requests may not leave the mesh.
egress: deny

outbound:
  default:
    timeouts: {reply: 30s}
  agent://inventory-checker:
    # A canary, for calls that name no version.
    split: {v1: 90, v2: 10}
    timeouts: {total: 5s}
    actions:
      get_stock:
        # Safe to repeat, so it may be retried and sent to the cache even after a timeout.
        idempotent: true
        fallback: agent://inventory-cache/v1
