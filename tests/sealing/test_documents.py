"""Documents that Python seals, and changes, posted to the inbound listener."""

import base64
import copy
import json
import time

import jwt
import pytest
from core.support import refusal
from cryptography.hazmat.primitives.asymmetric import x25519
from harness import fetch, wait_for
from registry.support import tls
from sealing import seals


class Desk:
    """The agent `stock`, which requires a signature, and the peer `orders`."""

    def __init__(self, mesh, **config):
        self.mesh, self.orders = mesh, mesh.identity("orders")
        self.stock = mesh.serve("stock", identity=mesh.identity("stock"), **{"inbound": {"seal": "sign"}} | config)

    @property
    def readers(self):
        return {"agent://stock": seals.public_key(self.mesh.folder / "ca/stock.seal.pub")}

    def make(self, **options):
        return seals.make(self.orders, **options)

    def post(self, document, identity=None, **options):
        context = tls(self.orders["ca"], identity or self.orders)
        return fetch(self.stock.sidecar.inbound, "POST", "/api/v1/message", json=document, tls=context, **options)

    def runs(self, document):
        return [each for each in self.stock.requests if each.headers["envelope-message-id"] == id_of(document)]

    def takes(self, document, **options):
        response = self.post(document, **options)
        assert response.status == 202, response.body
        return wait_for(lambda: self.runs(document), "the message")[0]

    def refuses(self, document, code="unauthenticated", key=None, **options):
        cause = refusal(self.post(document, **options), code, key)
        assert not self.runs(document)
        return cause


def id_of(document):
    return document["header"].get("message_id")


@pytest.fixture(scope="module")
def desk(shared_mesh):
    return Desk(shared_mesh)


@pytest.fixture(params=["sign", "encrypt"])
def readers(request, desk):
    return desk.readers if request.param == "encrypt" else None


def test_the_agent_gets_what_was_sealed_and_nothing_else(desk, readers):
    document = desk.make(readers=readers, session_id="s", hidden=[("authorization", "Bearer t")])
    request = desk.takes(document, headers={"X-Added": "1", "envelope-priority": "high"})
    assert (request.target, request.json) == ("/reserve", {"quantity": 5})
    seen = ["content-type", "authorization", "envelope-session-id", "envelope-priority", "x-added", "envelope-seal"]
    assert [request.headers[name] for name in seen] == ["application/json", "Bearer t", "s", "normal", None, None]


def test_a_copy_runs_nothing_even_after_a_crash(desk, readers):
    document = desk.make(readers=readers)
    desk.takes(document)
    wait_for(lambda: desk.stock.sidecar.metric("outbox_backlog") == 0, "the outcome")
    desk.stock.sidecar.kill()
    desk.stock.sidecar.start()
    assert desk.post(document).json["payload"]["state"] == "completed"
    assert len(desk.runs(document)) == 1


CHANGES = [
    {"action": "delete"},
    {"message_id": "other"},
    {"session_id": "other"},
    {"session_id": None},
    {"correlation_id": "added"},
    {"recipient": "agent://stock"},
    {"sender": "agent://admin/v1"},
    {"priority": "high"},
    {"timeout_ms": 1},
    {"requires_ack": False},
    {"callback_endpoint": "/elsewhere"},
    {"content_type": "application/problem+json"},
    {"query": "all=1"},
    {"Unknown": {"deep": 1}},
]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
def test_a_changed_field_never_runs(desk, readers, change):
    document = desk.make(readers=readers, session_id="s")
    document["header"] |= change
    assert "envelope was changed" in desk.refuses(document)


def test_a_changed_payload_or_section_never_runs(desk, readers):
    document = desk.make(readers=readers)
    other = desk.make(readers=readers, payload={"quantity": 500})["payload"]
    for change in [{"payload": other}, {"payload": None}, {"trace": {"trace_id": "t"}}, {"more": 1}]:
        assert "changed after it was sealed" in desk.refuses(document | change)
    desk.takes(document)


def test_changed_claims_never_run(desk, readers):
    document = desk.make(readers=readers)
    jose, _, signature = document["header"]["seal"].split(".")
    claims = seals.b64(json.dumps(seals.claims_of(document) | {"exp": int(time.time()) + 900}).encode())
    document["header"]["seal"] = f"{jose}.{claims}.{signature}"
    assert "signature is wrong" in desk.refuses(document)


def test_a_message_for_another_never_runs(desk, readers):
    for recipient in ["agent://billing/v1", "agent://stock/v2"]:
        document = desk.make(readers=readers, recipient=recipient)
        assert f"is for {recipient}" in desk.refuses(document)
        document["header"]["recipient"] = "agent://stock/v1"
        assert f"is for {recipient}" in desk.refuses(document)


def test_only_the_senders_own_certificate_signs_for_it(desk):
    other, foreign = desk.mesh.identity("other"), desk.mesh.identity("orders", ca="foreign")
    assert "not the sender that it names" in desk.refuses(seals.make(other))
    assert "certificate is refused" in desk.refuses(seals.make(foreign))
    assert "signature is wrong" in desk.refuses(seals.make(desk.orders | {"key": other["key"]}))
    assert "the caller is agent://other/v1" in desk.refuses(desk.make(), "forbidden", identity=other)


@pytest.mark.parametrize("kind", seals.KEYS)
def test_each_algorithm_is_read(desk, kind):
    desk.takes(seals.make(seals.issue(desk.mesh, "orders", seals.KEYS[kind]())))


def test_what_is_no_signature_is_refused(desk):
    document = desk.make()
    jose, claims = jwt.get_unverified_header(document["header"]["seal"]), seals.claims_of(document)
    del jose["alg"]
    public = base64.b64decode(jose["x5c"][0])[-64:]
    for token in ["", "a.b.c", jwt.encode(claims, None, "none", jose), jwt.encode(claims, public, "HS256", jose)]:
        document["header"]["seal"] = token
        desk.refuses(document)
    del document["header"]["seal"]
    desk.refuses(document, "forbidden", "inbound.seal")
    assert "no certificate chain" in desk.refuses(desk.make(jose={"x5c": []}))
    assert "a2a-seal-1" in desk.refuses(desk.make(jose={"typ": "a2a-seal-2"}), "unsupported_version")


@pytest.mark.parametrize("pair", [("x y", "1"), ("x", "a\nb"), ("x", "\u0100")])
def test_a_signed_pair_that_is_no_header_is_refused(desk, pair):
    assert "`headers` are malformed" in desk.refuses(desk.make(hidden=[pair]))


def test_a_seal_that_a_copy_could_reuse_is_refused(desk):
    assert "not a message" in desk.refuses(desk.make(claims={"kind": "reply"}))
    assert "envelope-message-id" in desk.refuses(desk.make(message_id=None))
    assert "requires_ack" in desk.refuses(desk.make(requires_ack=False), "invalid_envelope")
    now = int(time.time())
    desk.refuses(desk.make(claims={"iat": now + 200, "exp": now + 10**6}), "invalid_envelope", "delivery.dedup_window")


def test_a_message_outlives_its_certificate_but_not_its_expiry(desk):
    now, day = int(time.time()), 24 * 3600
    expired = seals.issue(desk.mesh, "orders", start=-3 * day, end=-600)
    desk.takes(seals.make(expired, claims={"iat": now - 700}))
    assert "certificate is refused" in desk.refuses(seals.make(expired, claims={"iat": now - 500}))
    for claims in [{"iat": now - 700, "exp": now - 1}, {"iat": now - 2 * day}]:
        assert desk.post(seals.make(expired, claims=claims)).error == "expired"
    assert "check the clocks" in desk.refuses(desk.make(claims={"iat": now + 900, "exp": now + 1000}))


def test_another_agent_cannot_sign_a_ciphertext_as_its_own(desk):
    other, seen = desk.mesh.identity("other"), desk.make(readers=desk.readers)
    stolen, claims = copy.deepcopy(seen), seals.claims_of(seen)
    claims["headers"] = list((dict(claims["headers"]) | {"envelope-sender": "agent://other/v1"}).items())
    stolen["header"] |= {"sender": "agent://other/v1", "seal": seals.sign(other, claims)}
    assert "cannot be decrypted" in desk.refuses(stolen, identity=other)


def test_the_hidden_headers_cannot_restate_a_checked_field(desk):
    document = desk.make(readers=desk.readers, hidden=[("envelope-recipient", "agent://billing/v1")])
    assert "cannot be decrypted" in desk.refuses(document)


def test_a_message_to_other_keys_says_so(desk):
    public = x25519.X25519PrivateKey.generate().public_key()
    assert "did not encrypt" in desk.refuses(desk.make(readers={"agent://billing": public}), "forbidden")
    desk.refuses(desk.make(readers={"agent://stock": public}), "unreachable", "identity.seal_keys")
    old = desk.make(readers={"agent://stock": public}, claims={"iat": int(time.time()) - 200})
    desk.refuses(old, "forbidden", "identity.seal_keys")


def test_a_rotation_leaves_earlier_keys_readable(mesh):
    desk = Desk(mesh, inbound={"seal": "encrypt"})
    desk.takes(desk.make(readers=desk.readers))
    waiting, before = desk.make(readers=desk.readers), desk.readers
    mesh.identity("stock/v2")
    assert desk.readers == before
    mesh.cli("cert", "rekey", "ca", "stock").check_returncode()
    assert desk.readers != before and (mesh.folder / "ca/stock.seal.key").stat().st_mode & 0o777 == 0o600
    later = desk.make(readers=desk.readers)
    wait_for(lambda: desk.post(later).status == 202, "the new key")
    desk.takes(waiting)
    desk.refuses(desk.make(), "forbidden", "inbound.seal")


def test_key_files_are_read_as_editors_save_them(mesh):
    desk, file = Desk(mesh), mesh.folder / "ca/stock.seal.key"
    pem = file.read_bytes()
    file.write_bytes((mesh.folder / "ca/stock-v1.key").read_bytes())
    document = desk.make(readers=desk.readers)
    assert "stock.seal.key must hold X25519" in desk.refuses(document, "unreachable", "identity.seal_keys")
    file.write_bytes(b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))
    wait_for(lambda: desk.post(document).status == 202, "the mended file")
