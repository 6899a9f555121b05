"""The request that an operation's payload becomes, byte for byte."""

import base64
import email

import msgpack
import pytest
from harness import Mesh
from skills.described import API, Described, description, operation, parameter

TEXT, LIST, OBJECT = "a b", ["x", "y"], {"R": 1, "G": 2}
# Each style with and without `explode`, and what it makes of the three values.
STYLES = [
    ("path", "simple", False, "a%20b", "x,y", "R,1,G,2"),
    ("path", "simple", True, "a%20b", "x,y", "R=1,G=2"),
    ("path", "label", False, ".a%20b", ".x,y", ".R,1,G,2"),
    ("path", "label", True, ".a%20b", ".x.y", ".R=1.G=2"),
    ("path", "matrix", False, ";c=a%20b", ";c=x,y", ";c=R,1,G,2"),
    ("path", "matrix", True, ";c=a%20b", ";c=x;c=y", ";R=1;G=2"),
    ("query", "form", False, "c=a%20b", "c=x,y", "c=R,1,G,2"),
    ("query", "form", True, "c=a%20b", "c=x&c=y", "R=1&G=2"),
    ("query", "spaceDelimited", False, "c=a%20b", "c=x%20y", "c=R%201%20G%202"),
    ("query", "pipeDelimited", False, "c=a%20b", "c=x%7Cy", "c=R%7C1%7CG%7C2"),
    ("query", "deepObject", True, "c=a%20b", "c%5B0%5D=x&c%5B1%5D=y", "c%5BR%5D=1&c%5BG%5D=2"),
    ("header", "simple", False, "a b", "x,y", "R,1,G,2"),
    ("header", "simple", True, "a b", "x,y", "R=1,G=2"),
]


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


SCHEMAS = {
    "Named": {
        "type": "object",
        "required": ["id", "name"],
        "additionalProperties": False,
        "properties": {"id": {"type": "integer", "readOnly": True}, "name": {"type": "string", "pattern": "\\p{Java"}},
    },
    "Node": {
        "allOf": [
            ref("Named"),
            {
                "properties": {
                    "parent": {"nullable": True, "allOf": [ref("Node")]},
                    "size": {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
                    "mood": {"type": "string", "enum": ["calm"], "nullable": True},
                }
            },
        ]
    },
    "Term": {"oneOf": [ref("and"), ref("or"), {"type": "integer"}]},
    **{
        name: {"type": "object", "properties": {"of": {"type": "array", "items": ref("Term")}, "op": {"const": name}}}
        for name in ["and", "or"]
    },
    "Pet": {"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}},
    "Cat": {"allOf": [ref("Pet"), {"required": ["lives"], "properties": {"lives": {"type": "integer"}}}]},
    "Dog": {"allOf": [ref("Pet"), {"required": ["tricks"], "properties": {"tricks": {"type": "array"}}}]},
}
PATHS = {
    **{
        f"/{n}/{{c}}" if where == "path" else f"/{n}": {
            "get": operation(f"style{n}", parameter("c", where, style=style, explode=explode))
        }
        for n, (where, style, explode, *_) in enumerate(STYLES)
    },
    "/nodes/{id}": {
        "parameters": [{"$ref": "#/components/parameters/id"}, parameter("dry", type="string")],
        "put": operation("node", parameter("dry", type="boolean"), body=ref("Node")),
        "delete": operation("twice", parameter("id"), parameter("id", "header")),
    },
    "/pets": {"post": operation("pet", body=ref("Pet"))},
    "/either": {"post": operation("either", body={"anyOf": [ref("Named"), {"type": "object"}]})},
    "/query": {"post": operation("query", body={"properties": {"where": ref("Term")}})},
    "/flawed": {
        "get": operation(
            "flawed",
            parameter("states", schema={"type": "array", "items": {"enum": ["open"]}, "enum": ["open"]}),
            parameter("size", schema={"type": "integer", "enum": ["1", "2"]}),
            parameter("code", schema={"type": "string", "pattern": "/^a$/"}),
        )
    },
    "/upload": {
        "post": operation(
            "upload",
            body={"properties": {"file": {"anyOf": [{"type": "string", "format": "binary"}, {"type": "null"}]}}},
            kind="multipart/form-data",
        )
    },
    "/json": {"get": operation("json", {"name": "q", "in": "query", "content": {"application/json": {"schema": {}}}})},
    "/bytes": {"post": operation("bytes", parameter("body"), body={"format": "binary"}, kind="image/png")},
    "/xml": {"post": operation("xml", body={"type": "object"}, kind="application/xml")},
    "/files/{path}": {"get": operation("file", parameter("path", "path", "string", **{"x-multi-segment": True}))},
    "/own": {"servers": [{"url": "/v2/"}], "post": operation("own")},
    "/größe *": {"get": operation("odd")},
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    servers = [{"url": "https://api.example/{version}", "variables": {"version": {"default": "v1"}}}]
    components = {"schemas": SCHEMAS, "parameters": {"id": parameter("id", "path", "integer")}}
    with Mesh(tmp_path_factory.mktemp("mesh")) as mesh:
        yield Described(mesh, description(PATHS, servers=servers, components=components))


@pytest.mark.parametrize("n", range(len(STYLES)))
def test_each_style_is_written_as_openapi_says(api, n):
    where, _, _, *written = STYLES[n]
    requests = [api.sent(f"style{n}", {"c": value}) for value in [TEXT, LIST, OBJECT]]
    if where == "header":
        assert [request.headers["c"] for request in requests] == written
    else:
        assert [request.target for request in requests] == [f"/v1/{n}{'/?'[where == 'query']}{w}" for w in written]
    assert {(request.method, request.body, request.headers["content-type"]) for request in requests} == {
        ("GET", b"", None)
    }


@pytest.mark.parametrize(
    "skill, payload, target, kind, body",
    [
        (
            "node",
            {"id": 7, "dry": True, "name": "n", "mood": None, "parent": {"name": "p", "parent": None}},
            "/v1/nodes/7?dry=true",
            "application/json",
            b'{"name":"n","mood":null,"parent":{"name": "p", "parent": null}}',
        ),
        ("twice", {"id": 7, "query_id": "q", "header_id": "h"}, "/v1/nodes/7?id=q", None, b""),
        ("pet", {"lives": 9, "tricks": []}, "/v1/pets", "application/json", b'{"lives":9,"tricks":[]}'),
        ("json", {"q": ["a"]}, "/v1/json?q=%5B%22a%22%5D", None, b""),
        ("bytes", {"query_body": 1, "body": "AP8="}, "/v1/bytes?body=1", "image/png", b"\0\xff"),
        ("xml", {"body": "<é/>"}, "/v1/xml", "application/xml", "<é/>".encode()),
        ("file", {"path": "a/b c"}, "/v1/files/a/b%20c", None, b""),
        ("style6", {"c": "a,b"}, "/v1/6?c=a%2Cb", None, b""),
        ("flawed", {"states": ["open"], "size": 1, "code": "a"}, "/v1/flawed?states=open&size=1&code=a", None, b""),
        ("either", {"name": 7}, "/v1/either", "application/json", b'{"name":7}'),
        ("own", None, "/v2/own", None, b""),
        ("odd", {}, "/v1/gr%C3%B6%C3%9Fe%20%2A", None, b""),
    ],
)
def test_a_payload_becomes_its_request(api, skill, payload, target, kind, body):
    request = api.sent(skill, payload)
    assert (request.target, request.headers["content-type"], request.body) == (target, kind, body)
    assert (request.headers["envelope-action"], request.headers["host"]) == (skill, api.caller.outbound)


@pytest.mark.parametrize(
    "skill, payload, field",
    [
        ("node", {"id": 7, "name": "n", "parent": {"name": "p", "size": 0}}, "/parent/size"),
        ("node", {"id": 7, "name": "n", "dry": "yes"}, "/dry"),
        ("node", {"id": 7}, "/name"),
        ("node", [7], ""),
        ("pet", {"lives": "nine"}, "/lives"),
        ("file", {"path": "a/../b"}, "/path"),
        ("style7", {"c": {"_method": "DELETE"}}, "/c"),
        ("style7", {"c": "a" * 70_000}, "/c"),
        ("style9", {"c": ["a|b"]}, "/c"),
        ("style6", {"c": ["a,b"]}, "/c"),
        ("style0", {"c": ["a,b"]}, "/c"),
        ("flawed", {"states": ["shut"]}, "/states/0"),
    ],
)
def test_a_payload_that_makes_no_exact_request_is_refused(api, skill, payload, field):
    before = len(api.requests)
    response = api.run(skill, payload)
    assert (response.error, response.json["path"], len(api.requests)) == ("invalid_payload", field, before)


def test_a_fault_deep_in_a_recursive_payload_is_named_without_trying_each_way_to_it(api):
    def nested(term):
        for _ in range(25):
            term = {"of": [term], "op": "or"}
        return {"where": term}

    assert api.sent("query", nested(1)).json == nested(1)
    assert api.run("query", nested("one")).json["path"] == "/where" + "/of/0" * 25
    # The valid items before it take nothing from the search.
    assert api.run("query", {"where": {"of": [{"op": "or"}] * 2000 + ["one"]}}).json["path"] == "/where/of/2000"


def test_an_optional_file_may_be_null(api):
    assert b"name=" not in api.sent("upload", {"file": None}).body


def test_a_payload_may_have_another_encoding_but_no_key_twice(api):
    def run(body, kind):
        return api.caller.call("POST", "/call/api/v1/pet", body, headers={"Content-Type": kind})

    assert run(msgpack.packb({"lives": 9}), "application/msgpack").status == 200
    assert (api.requests[-1].headers["content-type"], api.requests[-1].json) == ("application/json", {"lives": 9})
    assert run(b'{"lives": 9, "a": {"b": 1, "b": 2}}', "application/json").error == "invalid_payload"


def test_swagger_has_its_own_parameters_and_bodies(mesh):
    def listed(name, where, style):
        return {"name": name, "in": where, "type": "array", "items": {"type": "string"}, "collectionFormat": style}

    lists = [listed(style, "query", style) for style in ["csv", "ssv", "tsv", "pipes", "multi"]]
    pet = {"name": "pet", "in": "body", "required": True, "schema": {"$ref": "#/definitions/Pet"}}
    document = {
        "swagger": "2.0",
        "host": "api.example",
        "basePath": "/v1",
        "securityDefinitions": {"key": {"type": "apiKey", "in": "header", "name": "X-Badge"}},
        "definitions": {"Pet": {"properties": {"name": {"type": "string", "x-nullable": True}}}},
        "paths": {
            "/find": {"get": operation("find", *lists, {"name": "x_badge", "in": "header", "type": "string"})},
            "/pets": {"post": operation("add", pet)},
            "/form": {"post": operation("form", listed("tags", "formData", "csv"))},
            "/photo": {"post": operation("photo", {"name": "file", "in": "formData", "type": "file"})},
        },
    }
    api = Described(mesh, document)
    found = api.sent("find", {parameter["name"]: LIST for parameter in lists})
    assert found.target == "/v1/find?csv=x,y&ssv=x%20y&tsv=x%09y&pipes=x%7Cy&multi=x&multi=y"
    assert api.run("find", {"x_badge": "a"}).json["path"] == "/x_badge"
    assert api.sent("add", {"name": None}).json == {"name": None}
    assert api.run("add", {"name": 1}).json["path"] == "/name"
    assert api.sent("form", {"tags": LIST}).body == b"tags=x,y"
    photo = api.sent("photo", {"file": base64.b64encode(b"\xff").decode()})
    (part,) = email.message_from_bytes(
        f"Content-Type: {photo.headers['content-type']}\r\n\r\n".encode() + photo.body
    ).get_payload()
    assert (part.get_filename(), part.get_payload(decode=True)) == ("file", b"\xff")


def test_the_config_may_replace_the_base_path(mesh):
    document = description({"/a": {"post": operation("a")}}, servers=[{"url": "https://gateway.example/public"}])
    assert Described(mesh, document, app={"operations": {"base_path": "/"}}).sent("a", {}).target == "/a"


def test_an_agent_that_speaks_envelopes_gets_the_checked_payload_whole(mesh):
    document = description({"/stock/{sku}": {"get": operation("count", parameter("sku", "path", "string"))}})
    api = Described(mesh, document, app={"speaks": "envelope"}, actions={"other": {"allow": ["agent://orders"]}})
    assert api.caller.send(API, "count", {"sku": "P1"}).status == 200
    got = api.requests[0].json
    assert (got["header"]["action"], got["payload"]) == ("count", {"sku": "P1"})
    assert [api.run(skill, {}).error for skill in ["count", "other", "none"]] == [
        "invalid_payload",
        None,
        "unknown_action",
    ]
