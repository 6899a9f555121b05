"""A seal names the one before it, so that one verified signature stands for those that arrive together."""

import hashlib
import json

import pytest
from durable.support import payloads
from harness import wait_for
from sealing import seals
from sealing.test_nats import Files, compact, fleet, intercepted, server  # noqa: F401

pytestmark = pytest.mark.servers
PAIRS = 30


def digest(document):
    return seals.b64(hashlib.sha256(document["header"]["seal"].encode()).digest())


def with_wrong_signature(document):
    signed, _ = document["header"]["seal"].rsplit(".", 1)
    return document | {"header": document["header"] | {"seal": f"{signed}.{seals.b64(bytes([1] * 64))}"}}


def test_each_seal_names_the_one_before_it_and_stands_alone(fleet):  # noqa: F811
    keys = Files(fleet)
    orders = fleet.sender(**keys.config("orders"))
    raws = [intercepted(fleet, orders)[1] for _ in range(3)]
    documents = [json.loads(raw) for raw in raws]
    assert [seals.claims_of(each).get("previous") for each in documents] == [None, *map(digest, documents[:2])]
    assert all(seals.read(raw, keys.folder / "ca.crt")[0].endswith(f"orders-{fleet.tag}/v1") for raw in raws)


@pytest.mark.parametrize("voucher", ["its signer", "another signer", "a forgery"])
def test_only_its_own_signer_vouches_for_a_seal(fleet, voucher):  # noqa: F811
    """A wrong signature shows whether a seal was taken on the word of the next."""
    keys = Files(fleet)
    identities = {name: keys.config(name)["identity"] for name in ["orders", "other"]}

    def make(name, payload, **claims):
        sender = f"agent://{name}-{fleet.tag}/v1"
        return seals.make(identities[name], payload, claims=claims, sender=sender, recipient=fleet.stock)

    fleet.receiver(**keys.config("stock")).sidecar.stop()
    for _ in range(PAIRS):
        first = with_wrong_signature(make("orders", "first"))
        second = make("other" if voucher == "another signer" else "orders", "second", previous=digest(first))
        for document in [first, with_wrong_signature(second) if voucher == "a forgery" else second]:
            fleet.server.post(fleet.queue, compact(document))
    stock = fleet.receiver(**keys.config("stock"))
    wait_for(lambda: fleet.server.stored(fleet.queue) == 0, "the end of the backlog")
    assert ("first" in payloads(stock)) == (voucher == "its signer")
    assert payloads(stock).count("second") == (0 if voucher == "a forgery" else PAIRS)
