"""A config made of several files, `--set` and flags."""

from core.support import refusal
from harness import wait_for


def test_later_parts_are_merged_over_earlier_ones_and_all_files_reload(mesh):
    agent, second = mesh.agent(), mesh.folder / "second.yaml"
    second.write_text("app:\n  # speaks: envelope\nactions: {b: {http: POST /second}, c: {http: POST /second}}")
    inline = "{agent: inline, actions: {c: {http: POST /inline}}}"
    actions = {name: {"http": f"POST /first/{name}"} for name in "abc"}
    arguments = ["--config", second, "--set", inline, "--agent", "flag"]
    sidecar = mesh.sidecar("first", agent, actions=actions, arguments=arguments)
    for action in "abc":
        sidecar.send("agent://flag", action)
    assert [request.target for request in agent.requests] == ["/first/a", "/second", "/inline"]
    second.write_text("inbound: {allow: []}")
    wait_for(lambda: sidecar.send("agent://flag", "a").error)
    refusal(sidecar.send("agent://flag", "a"), "forbidden", "inbound.allow")


def test_a_path_is_relative_to_the_file_that_gives_it(mesh):
    mesh.identity("a", ca="pki")
    (mesh.folder / "pki/mesh.yaml").write_text("identity: {ca: ca.crt}")
    (mesh.folder / "own.yaml").write_text("identity: {cert: pki/a-v1.crt, key: pki/a-v1.key}")
    inline = "{agent: a, listen: {outbound: 0, inbound: 0, admin: 0, metrics: 0}}"
    result = mesh.cli("run", "--config", "pki/mesh.yaml", "--config", "own.yaml", "--set", inline, "--", "true")
    assert result.returncode == 0, result.stderr


def test_a_fault_names_the_part_that_it_came_from(mesh):
    (mesh.folder / "good.yaml").write_text("agent: a\ninbound: {concurrency: 1}")
    (mesh.folder / "bad.yaml").write_text("\n\ninbound: {queue: long}")
    for arguments, place in [
        (["--config", "bad.yaml", "--config", "good.yaml"], "bad.yaml:3: inbound.queue"),
        (["--config", "good.yaml", "--config", "bad.yaml"], "bad.yaml:3: inbound.queue"),
        (["--config", "good.yaml", "--set", "inbound: {concurrency: 0}"], "--set:1: inbound.concurrency"),
        (["--config", "good.yaml", "--set", "drain=5s"], "--set: expected keys and values"),
    ]:
        assert place in mesh.cli("run", *arguments, "--outbound", "0", "--", "true").stderr
