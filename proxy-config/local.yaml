# yaml-language-server: $schema=schema.json
#
# One agent in the local mesh: no certificates and no addresses to set up.
#   a2a-sidecar run --config local.yaml -- python3 orders.py
agent: agent://order-processor/v1

app:
  url: http://127.0.0.1:8080

listen:
  # For a client whose only setting is a port.
  ports:
    8081: agent://inventory-checker/v1

# For a client that has a host name built in and follows HTTP_PROXY.
hosts:
  inventory.internal:8080: agent://inventory-checker/v1

telemetry:
  access_log: all
