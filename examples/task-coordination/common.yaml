# What the three sidecars share. run.py sets the variables.
listen: {outbound: 0}
state_dir: "${STATE_DIR}"
# What is not delivered by then stays on disk for the next start.
drain: 1s
delivery: {max_backoff: 2s}
