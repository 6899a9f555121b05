"""`--help`, `--version`, `cert` and `send`."""

import datetime
import json
import stat
import tomllib

import pytest
from cryptography import x509
from harness import ROOT, Reply, free_port


def test_version_is_the_crates(mesh):
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    assert mesh.cli("--version").stdout == f"a2a-sidecar {version}\n"


def test_help_lists_the_commands_and_an_example(mesh):
    text = mesh.cli("--help").stdout
    assert all(f"\n  {command} " in text for command in ["run", "check", "cert", "send"])
    assert "a2a-sidecar run --agent" in text


def test_a_certificate_names_its_agent_and_lasts_as_asked(mesh):
    mesh.cli("cert", "init", "pki").check_returncode()
    mesh.cli("cert", "issue", "pki", "agent://billing/v2", "--days", 7).check_returncode()
    folder = mesh.folder / "pki"
    ca, cert = (x509.load_pem_x509_certificate((folder / name).read_bytes()) for name in ["ca.crt", "billing-v2.crt"])
    cert.verify_directly_issued_by(ca)
    names = cert.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert names.get_values_for_type(x509.UniformResourceIdentifier) == ["spiffe://a2a.local/agent/billing/v2"]
    assert (cert.not_valid_after_utc - datetime.datetime.now(datetime.UTC)).days == 6
    assert [stat.S_IMODE((folder / key).stat().st_mode) for key in ["ca.key", "billing-v2.key"]] == [0o600, 0o600]


def test_an_authority_is_never_replaced(mesh):
    mesh.cli("cert", "init", "pki").check_returncode()
    key = (mesh.folder / "pki/ca.key").read_bytes()
    again = mesh.cli("cert", "init", "pki")
    assert again.returncode == 1 and "already" in again.stderr
    assert (mesh.folder / "pki/ca.key").read_bytes() == key


def test_issuing_without_an_authority_says_how_to_make_one(mesh):
    result = mesh.cli("cert", "issue", "nowhere", "billing")
    assert result.returncode == 1 and "cert init nowhere" in result.stderr


@pytest.fixture(scope="module")
def shop(shared_mesh):
    shared_mesh.serve("shop", lambda request: Reply(409 if request.target == "/clash" else 200, request.json))
    return shared_mesh.sidecar("buyer")


def test_send_finds_its_sidecar_by_name_address_or_environment(shared_mesh, shop):
    ways = [(["--agent", "buyer"], {}), (["--admin", shop.admin], {}), ([], {"A2A_SIDECAR_URL": shop.url})]
    for flags, env in ways:
        result = shared_mesh.cli("send", "agent://shop/v1", "buy", '{"n": 12345678901234567890123}', *flags, env=env)
        reply = json.loads(result.stdout)
        assert (result.returncode, reply["payload"]) == (0, {"n": 12345678901234567890123})
        assert (reply["header"]["action"], reply["header"]["recipient"]) == ("buy_response", "agent://buyer/v1")


def test_send_reads_standard_input_and_sets_ids(shared_mesh, shop):
    flags = ["--agent", "buyer", "--id", "m1", "--session", "s1"]
    reply = json.loads(shared_mesh.cli("send", "shop", "buy", "-", *flags, input="[1]\n").stdout)
    assert (reply["payload"], reply["header"]["correlation_id"], reply["header"]["session_id"]) == ([1], "m1", "s1")


@pytest.mark.parametrize(
    "arguments, hint",
    [
        (["shop", "clash", "--agent", "buyer"], "409"),
        (["nobody", "buy", "--agent", "buyer"], "unknown_agent"),
        (["shop", "buy", "{oops", "--agent", "buyer"], "not JSON"),
        (["shop", "buy", "--agent", "stranger"], "no sidecar of agent://stranger"),
    ],
)
def test_send_fails_with_the_cause(shared_mesh, shop, arguments, hint):
    result = shared_mesh.cli("send", *arguments)
    assert result.returncode == 1 and hint in result.stderr


def test_send_without_a_sidecar_says_how_to_start_one(mesh):
    result = mesh.cli("send", "shop", "buy", env={"A2A_SIDECAR_URL": f"http://127.0.0.1:{free_port()}"})
    assert result.returncode == 1 and "a2a-sidecar run" in result.stderr
