"""The examples in docs/guides/workflows.md."""

import json
import os
from pathlib import Path

import pytest
import yaml
from core.support import arrived
from core.test_examples import blocks
from durable.support import in_turn
from harness import BINARY, program

PAGE = "docs/guides/workflows.md"


@pytest.mark.servers
def test_the_examples_do_what_the_page_says(mesh):
    def run(number):
        path = os.pathsep.join([str(Path(BINARY).parent), str(Path(program("curl")).parent), os.environ["PATH"]])
        shell = mesh.spawn("sh", "-ec", blocks(PAGE, "sh")[number], env={"PATH": path, "A2A_SIDECAR_URL": orders.url})
        assert shell.wait(120) == 0
        return shell.log.read_text()

    def steady(value):
        """Without the values that differ from run to run."""
        varying = ["created", "ended", "trace_id", "started_ms", "ended_ms", "message_id"]
        if isinstance(value, dict):
            return {key: key in varying or steady(member) for key, member in value.items()}
        return list(map(steady, value)) if isinstance(value, list) else value

    mesh.serve("stock")
    mesh.serve("carrier-b", in_turn({"price": 9.5}))
    billing = mesh.serve("billing", in_turn({"receipt": "r-1"}), subscribe={"topic://orders/placed": None})
    orders = mesh.sidecar("orders", workflows=yaml.safe_load(blocks(PAGE, "yaml")[0])["workflows"])
    run(0)
    status = json.loads(run(1))
    status["steps"] = {"charge": status["steps"]["charge"]}
    # The harness writes a config's keys in the order of the alphabet.
    status["steps"]["charge"]["needs"].reverse()
    assert steady(status) == steady(json.loads(blocks(PAGE, "json")[0]))
    arrived(billing, 2)
    assert billing.requests[0].json == {"customer": "ada", "amount": 9.5}
    assert "order-7" in run(2)


def test_the_workflow_with_an_allow_is_a_skill(mesh):
    mesh.serve("stock", in_turn({"reserved": 1}))
    mesh.sidecar("shop", workflows=yaml.safe_load(blocks(PAGE, "yaml")[1])["workflows"])
    assert mesh.sidecar("orders").call("POST", "/call/shop/v1/order").json == {"reserved": 1}
