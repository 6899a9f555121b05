"""Calls a gRPC agent on one connection for each line of its input, and prints the sender that the agent saw."""

import sys

import grpc

with grpc.insecure_channel(sys.argv[1]) as channel:
    for _ in sys.stdin:
        _, call = channel.unary_unary("/shop.Stock/Unary").with_call(b"hello")
        print(dict(call.initial_metadata()).get("seen-envelope-sender"), flush=True)
