"""The yardstick for durable messages: a Redis stream that syncs every write, with 64 senders and one reader."""

import time
from typing import Any

import redis
from load import BODY, CONNECTIONS
from rig import LOAD_CPU, PROXY_CPU, Failed, Rig, free_port

STREAM, GROUP = "messages", "readers"
READ_AT_ONCE = 256


class RedisStream:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.port = rig, free_port()
        flags = ["--appendonly", "yes", "--appendfsync", "always", "--save", "", "--auto-aof-rewrite-percentage", 0]
        rig.serve(PROXY_CPU, self.port, "redis-server", "--bind", "127.0.0.1", "--port", self.port, *flags)
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2)

    def rate(self, messages: int) -> float:
        """Messages a second that are added, read by a consumer group, and acknowledged."""
        self.client.xgroup_create(STREAM, GROUP, mkstream=True)
        flags = ["-h", "127.0.0.1", "-p", self.port, "-c", CONNECTIONS, "-n", messages, "-q"]
        start, acknowledged = time.monotonic(), 0
        senders = self.rig.spawn(LOAD_CPU, "redis-benchmark", *flags, "XADD", STREAM, "*", "payload", BODY)
        while acknowledged < messages:
            read: Any = self.client.xreadgroup(GROUP, "reader", {STREAM: ">"}, count=READ_AT_ONCE, block=4000)
            if not read:
                raise Failed(f"Redis delivered {acknowledged} of {messages} messages")
            ids = [id for id, _ in read[0][1]]
            self.client.xack(STREAM, GROUP, *ids)
            acknowledged += len(ids)
        elapsed = time.monotonic() - start
        senders.popen.wait()
        self.client.delete(STREAM)
        return acknowledged / elapsed
