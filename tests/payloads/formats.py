"""Each encoding by its official library, and the config that describes the same messages to a sidecar."""

import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import avro.io
import avro.schema
import msgpack
from core.support import refusal
from google.protobuf import descriptor_pb2, json_format, message_factory

HERE = Path(__file__).parent


def descriptor_set():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--include_imports", "-I", HERE, "-o", f"{folder}/set", "shop.proto"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags], check=True)
        return Path(folder, "set").read_bytes()


DESCRIPTORS = descriptor_set()
MESSAGES = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS).file)
Order, Special = MESSAGES["shop.Order"], MESSAGES["shop.Special"]


def read_order(data):
    order = Order.FromString(data)
    return {name: getattr(order, name) for name in ["order_id", "note", "total", "weight", "paid"]} | {
        "speed": Order.Speed.Name(order.speed),
        "lines": [{"product_id": line.product_id, "quantity": line.quantity} for line in order.lines],
        "stock": dict(order.stock),
    }


@dataclass
class Format:
    type: str
    write: Callable
    read: Callable

    @property
    def headers(self):
        return {"Content-Type": self.type}

    def __str__(self):
        return self.type.split("/")[1]


def avro_format(file):
    schema = avro.schema.parse((HERE / file).read_text())

    def write(value):
        avro.io.DatumWriter(schema).write(value, avro.io.BinaryEncoder(output := io.BytesIO()))
        return output.getvalue()

    def read(data):
        value = avro.io.DatumReader(schema).read(avro.io.BinaryDecoder(source := io.BytesIO(data)))
        assert source.read() == b""
        return value

    return Format("application/avro", write, read)


JSON = Format("application/json", lambda value: json.dumps(value).encode(), json.loads)
MSGPACK = Format("application/msgpack", msgpack.packb, msgpack.unpackb)
PROTOBUF = Format(
    "application/x-protobuf", lambda value: json_format.ParseDict(value, Order()).SerializeToString(), read_order
)
AVRO, SPECIAL_AVRO = avro_format("order.avsc"), avro_format("special.avsc")
FORMATS = [JSON, MSGPACK, PROTOBUF, AVRO]

ORDER = {
    "order_id": -(2**63),
    "note": 'Ünï "🙂"\n',
    "total": 0.1,
    "weight": 2.5,
    "paid": False,
    "speed": "EXPRESS",
    "lines": [{"product_id": "P1", "quantity": 5}, {"product_id": "", "quantity": 0}],
    "stock": {"P1": 2**53 + 1},
}


def typed(message, avro_file):
    """An action whose payload and reply are of one type."""
    return {
        "protobuf": {"file": str(HERE / "shop.proto"), "payload": message, "reply": message},
        "avro": dict.fromkeys(["payload", "reply"], str(HERE / avro_file)),
    }


ACTIONS = {"order": typed("shop.Order", "order.avsc"), "special": typed("shop.Special", "special.avsc"), "free": {}}


def post(caller, to, action, form, body, **headers):
    """A plain call. A body that is not bytes is written in `form`."""
    body = body if isinstance(body, bytes) else form.write(body)
    return caller.call("POST", f"/agent/{to}/v1/{action}", body, headers=form.headers | headers)


def fault(response, key=None, delivered="no"):
    """The path and the cause of an `invalid_payload`."""
    cause = refusal(response, "invalid_payload", key, delivered)
    return response.json.get("payload", {}).get("error", response.json)["path"], cause
