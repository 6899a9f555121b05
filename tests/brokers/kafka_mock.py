"""librdkafka's mock cluster as a process. It prints its address, then obeys the lines `down` and `up`."""

import ctypes
import sys
from pathlib import Path

import confluent_kafka

[path] = (Path(confluent_kafka.__file__).parents[1] / "confluent_kafka.libs").glob("librdkafka*")
library = ctypes.CDLL(str(path))
library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p

client = ctypes.c_void_p(library.rd_kafka_new(0, None, None, ctypes.c_size_t(0)))
cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(client, 1))
library.rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0)
print(library.rd_kafka_mock_cluster_bootstraps(cluster).decode(), flush=True)
for line in sys.stdin:
    getattr(library, f"rd_kafka_mock_broker_set_{line.strip()}")(cluster, 1)
    print("done", flush=True)
