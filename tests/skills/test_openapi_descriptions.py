"""Reading descriptions: their forms, names and faults, and two public collections of them."""

import json
import re

import jsonschema
import pytest
import yaml
from harness import ROOT, wait_for
from skills.described import Described, check, description, listed_by, operation, parameter

PACKAGES = ROOT / "target/openapi-descriptions/node_modules"
GITHUB = PACKAGES / "@octokit/openapi/generated/api.github.com.json"
METHODS = ["get", "put", "post", "delete", "options", "head", "patch", "trace"]
YAML = """\
openapi: 3.1
info: {title: Shop, version: 1}
x-shared: &shared
  responses: {200: {description: fine}}
paths:
  /größe:
    get: {<<: *shared, operationId: 2024, summary: Größe}
    post: {<<: *shared, operationId: no}
"""


@pytest.mark.parametrize(
    "content",
    [
        YAML.encode(),
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        *[json.dumps(yaml.load(YAML, yaml.BaseLoader), indent="\t").encode(name) for name in ["utf-8-sig", "utf-16"]],
    ],
)
def test_a_description_is_read_however_it_was_saved(mesh, content):
    assert check(mesh, content).stdout == "api.yaml is valid\nskills:\n  2024  Größe\n  no\n"


def test_no_scalar_of_yaml_keeps_a_description_from_loading(mesh):
    example = "x-example: {maximum: 18446744073709552000, minimum: -9223372036854776000, null: !!binary /w==}\n"
    assert listed_by(check(mesh, (YAML + example).encode())) == (["2024", "no"], {})


def test_skills_too_large_to_list_have_an_error_in_the_catalog_and_still_run(mesh):
    body = {"properties": {"a": {"$ref": "#/components/schemas/Large"}}}
    paths = {f"/{n}": {"post": operation(f"run{n}", body=body)} for n in range(5000)}
    api = Described(mesh, description(paths, components={"schemas": {"Large": {"description": "a" * 200_000}}}))
    entry = api.caller.call("GET", "/api/v1/agents/api").json
    assert (entry["up"], entry["skills"], entry["error"]) == (True, [], "the list of its skills is over 16 MiB")
    assert api.sent("run7", {}).target == "/7"


def test_the_catalog_follows_a_change_of_nothing_but_a_schema(mesh):
    def with_type(name):
        return description({"/a": {"get": operation("a", parameter("p", type=name))}})

    api = Described(mesh, with_type("string"))
    api.skills()
    api.document = with_type("integer")
    assert api.run("unknown", {}).error == "unknown_action"
    wait_for(lambda: api.skills()["a"]["input_schema"]["properties"]["p"] == {"type": "integer"})


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "no OpenAPI description"),
        (b"<!doctype html>", "no OpenAPI description"),
        (b'{"openapi": "3.0.0",\n "paths": }', "not valid JSON: expected value at line 2"),
        (b"openapi: 3.0.0\npaths: [\n", "not valid YAML"),
        (b'{"swagger": "1.2"}', 'its version is "1.2"'),
        (b'{"openapi": "3.0.0", "paths": {"/a": {}, "/a": {}}}', 'the key "/a" is given twice'),
        pytest.param(b" " * (32 << 20) + b"{}", "over the limit of 32MiB", id="large"),
    ],
)
def test_check_names_what_is_wrong_with_a_description(mesh, content, cause):
    outcome = check(mesh, content)
    assert outcome.returncode != 0 and "app.openapi: api.doc: " in outcome.stderr and cause in outcome.stderr


@pytest.mark.parametrize(
    "app, actions, cause",
    [
        ({"openapi": "missing.yaml"}, {}, "missing.yaml is no file"),
        ({"openapi": "http://localhost:8080/openapi.json"}, {}, "a URL is never fetched"),
        ({"speaks": "mcp"}, {}, "needs `speaks: http`"),
        ({"operations": {"exclude": ["wpie"]}}, {}, '"wpie" stands for no operation'),
        ({"operations": {"base_path": "v1"}}, {}, "app.operations.base_path"),
        ({}, {"wpie": {"allow": []}}, "actions.wpie: no operation has this name"),
    ],
)
def test_check_refuses_a_config_that_does_not_fit_its_description(mesh, app, actions, cause):
    outcome = check(mesh, description({"/wipe": {"post": operation("wipe")}}), app, actions=actions)
    assert outcome.returncode != 0 and cause in outcome.stderr


def test_an_operation_without_an_id_of_its_own_is_named_by_its_method_and_path_in_any_order(mesh):
    paths = {
        "/items/{id}": {"get": {}, "put": operation("same"), "delete": operation("same")},
        "/a-b": {"get": {}},
        "/a_b": {"get": {}},
        "/c": {"get": operation("repos/get"), "put": operation("bad\x1b[2Jname", summary="\x1b[2Jtext")},
    }
    outcome = check(mesh, description(paths), actions={"ping": {"description": "Declared"}})
    names = ["delete_items_by_id", "get_a_b_", "get_a_b_", "get_items_by_id", "ping", "put_c", "put_items_by_id"]
    assert [re.sub("[0-9a-f]{8}$", "", name) for name in listed_by(outcome)[0]] == [*names, "repos/get"]
    assert "\x1b" not in outcome.stdout
    assert (
        check(mesh, description(dict(reversed(paths.items()))), actions={"ping": {"description": "Declared"}}).stdout
        == outcome.stdout
    )


def test_an_operation_that_cannot_be_used_is_left_out_with_its_reason_and_the_rest_work(mesh):
    elsewhere = mesh.agent()
    remote = {"$ref": f"http://127.0.0.1:{elsewhere.port}/pet.json"}
    paths = {
        "/good": {"get": operation("good"), "head": {}},
        "/remote": {"post": operation("a", body={"properties": {"pet": remote}})},
        "/dangling": {"get": operation("b", {"$ref": "#/components/parameters/none"})},
        "/circle": {"$ref": "#/paths/~1circle"},
        "/style": {"get": operation("c", parameter("p", style="matrix"))},
        "/a/../b": {"get": {}},
        "/deep": {"get": {"x-deep": json.loads("[" * 200 + "]" * 200)}},
        "/upload": {"post": operation("d", servers=[{"url": "https://uploads.example"}])},
    }
    api = Described(mesh, description(paths, servers=[{"url": "https://api.example"}]))
    wait_for(lambda: api.sidecar.logs("read the OpenAPI description"))
    causes = {line["operation"]: line["cause"] for line in api.sidecar.logs("an operation is left out")}
    wanted = {
        "HEAD /good": "no body",
        "POST /remote": "names another document",
        "GET /dangling": "names nothing",
        "* /circle": "in a circle",
        "GET /style": '"matrix"',
        "GET /a/../b": "`..`",
        "* /deep": "too deeply",
        "POST /upload": "another host",
    }
    assert causes.keys() == wanted.keys() and all(words in causes[key] for key, words in wanted.items()), causes
    assert listed_by(check(mesh, api.document)) == (["good"], causes)
    assert (api.sent("good", {}).target, api.run("a", {}).error, elsewhere.requests) == ("/good", "unknown_action", [])


def count_operations(document):
    def item(value):
        return document["paths"][value["$ref"].split("/")[-1].replace("~1", "/")] if "$ref" in value else value

    return sum(method in item(value) for value in document.get("paths", {}).values() for method in METHODS)


@pytest.mark.servers
def test_every_operation_of_readmes_examples_loads_or_is_left_out_with_its_reason(mesh):
    files = sorted(file for file in (PACKAGES / "@readme/oas-examples").glob("[23].*/**/*.*") if file.suffix != ".md")
    assert len(files) > 100
    causes = set()
    for file in files:
        names, left_out = listed_by(check(mesh, file.read_bytes()))
        document = (
            json.loads(file.read_bytes()) if file.suffix == ".json" else yaml.load(file.read_bytes(), yaml.CBaseLoader)
        )
        assert len(names) + len(left_out) == count_operations(document), file
        causes |= {cause.split(",")[0] for cause in left_out.values()}
    assert causes == {"another host serves it"}


@pytest.mark.servers
def test_the_schemas_of_readmes_examples_are_valid_and_stand_alone(mesh):
    files = sorted((PACKAGES / "@readme/oas-examples").glob("[23].*/json/**/*.json"))
    agent, caller, schemas = mesh.agent(), mesh.sidecar("caller"), {}
    for number, file in enumerate(files):
        sidecar = mesh.sidecar(f"api{number}", agent, app={"openapi": str(file)})
        entry = wait_for(lambda: caller.call("GET", f"/api/v1/agents/api{number}/v1").json)  # noqa: B023
        sidecar.kill()
        for skill in entry["skills"]:
            for schema in [skill["input_schema"], skill.get("output_schema", {})]:
                schemas[json.dumps(schema)] = schema
    assert len(schemas) > 300
    for text, schema in schemas.items():
        jsonschema.Draft202012Validator.check_schema(schema)
        assert set(re.findall(r'"\$ref": "([^"]*)"', text)) == {f"#/$defs/{name}" for name in schema.get("$defs", {})}


@pytest.mark.servers
def test_every_operation_of_github_loads_or_is_left_out_with_its_reason(mesh):
    api = Described(mesh, GITHUB.read_bytes(), actions={"repos/delete": {"allow": []}})
    loaded = wait_for(lambda: api.sidecar.logs("read the OpenAPI description"), seconds=90)[0]
    left_out = {line["operation"]: line["cause"] for line in api.sidecar.logs("an operation is left out")}
    assert left_out == {
        "POST /repos/{owner}/{repo}/releases/{release_id}/assets": 'another host serves it, "uploads.github.com"'
    }
    assert loaded["skills"] + 1 == count_operations(json.loads(api.document)) > 1000

    repo = {"owner": "o", "repo": "r"}
    issue = api.sent("issues/create", repo | {"title": "t", "labels": ["a", {"name": "b"}], "milestone": None})
    assert (issue.target, issue.json["labels"]) == ("/repos/o/r/issues", ["a", {"name": "b"}])
    assert api.sent("repos/get-content", repo | {"path": "a/b", "ref": "x"}).target == "/repos/o/r/contents/a/b?ref=x"
    assert api.run("repos/get-branch", repo | {"branch": "main/protection"}).json["path"] == "/branch"
    assert api.run("issues/list-for-repo", repo | {"state": "shut"}).json["path"] == "/state"
    assert api.caller.call("DELETE", "/agent/api/v1/repos/o/r").json["key"] == "actions.repos/delete.allow"
