"""Pydantic quotes a refused value apart from its name. A credential is hidden there too."""

import json

import pytest
from durable.support import QUICK, in_turn, post, reaches
from harness import Reply
from operating.support import Tap, command
from pydantic import BaseModel, Field, ValidationError


class Login(BaseModel):
    user: str = Field(max_length=2)
    password: str = Field(min_length=8)
    count: int


def refusal():
    with pytest.raises(ValidationError) as raised:
        Login(user="alice", password="s3cret", count="many")
    return raised.value


BODIES = {
    "as FastAPI answers": lambda error: {"detail": json.loads(error.json())},
    "cut": lambda error: {"detail": json.loads(error.json()), "trace": "x" * 5000},
    "as a tool's text": lambda error: {"content": [{"type": "text", "text": str(error)}]},
    "as a traceback": lambda error: str(error).encode(),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_refused_credential_is_hidden_and_other_refused_values_are_shown(mesh, body):
    mesh.serve("stock", in_turn(Reply(500, body(refusal()))), delivery=QUICK | {"max_attempts": 1})
    tap = Tap(orders := mesh.sidecar("orders"), "payloads=true")
    reaches(orders, post(orders, message_id="m1"), "dead")
    for text in [command(orders, "dead-letters", "show", "m1"), tap.next()["response"]["text"]]:
        assert "s3cret" not in text and "alice" in text and "many" in text
