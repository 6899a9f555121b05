"""The page's files, as the admin listener serves them."""

from harness import ROOT, fetch

FILES = ROOT / "src/admin/web"


def test_each_file_is_in_the_binary_and_has_the_policy(mesh):
    sidecar = mesh.sidecar("orders")
    types = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
    for file in FILES.iterdir():
        response = fetch(sidecar.admin, "GET", "/" if file.name == "index.html" else f"/web/{file.name}")
        assert (response.status, response.body) == (200, file.read_bytes()), file.name
        assert response.headers.get_content_type() == types[file.suffix]
        policy = dict(rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; "))
        assert policy.pop("require-trusted-types-for") == "'script'"
        assert set(policy.values()) == {"'self'", "'none'"}
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert response.headers["x-content-type-options"] == "nosniff"


def test_only_the_admin_listener_has_it_and_only_under_its_own_name(mesh):
    sidecar = mesh.sidecar("orders")
    assert [fetch(sidecar.metrics, "GET", path).status for path in ["/", "/web/main.js"]] == [404, 404]
    assert [fetch(sidecar.admin, "GET", path).status for path in ["/web/", "/web/../web.rs"]] == [404, 404]
    assert fetch(sidecar.admin, "GET", "/", headers={"Host": "elsewhere.example"}).status == 403
