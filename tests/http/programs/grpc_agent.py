"""A gRPC agent whose messages are plain bytes. It prints a line when a waiting call ends. Usage: [HOST:]PORT"""

import asyncio
import os
import sys

import grpc


async def unary(message, context):
    seen = [(f"seen-{key}", value) for key, value in context.invocation_metadata()]
    await context.send_initial_metadata(seen)
    context.set_trailing_metadata([("sum-bin", b"\x00\xff"), ("left", str(context.time_remaining()))])
    return message


async def fail(_, context):
    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "kein Glück: 100%", (("why", "asked"),))


async def download(message, context):
    for byte in message:
        yield bytes([byte])
    await fail(message, context)


async def upload(messages, _):
    return b"".join([message async for message in messages])


async def first(messages, _):
    return await anext(messages)


async def chat(messages, _):
    async for message in messages:
        if message == b"crash":
            os._exit(1)
        yield message.upper()


async def wait(message, _):
    try:
        if message == b"speak":
            yield b"waiting"
        await asyncio.Event().wait()
    finally:
        print("ended", flush=True)


async def main():
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
        "Download": grpc.unary_stream_rpc_method_handler(download),
        "Wait": grpc.unary_stream_rpc_method_handler(wait),
        "Upload": grpc.stream_unary_rpc_method_handler(upload),
        "First": grpc.stream_unary_rpc_method_handler(first),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Stock", methods)])
    server.add_insecure_port(sys.argv[1] if ":" in sys.argv[1] else f"127.0.0.1:{sys.argv[1]}")
    await server.start()
    await server.wait_for_termination()


asyncio.run(main())
