"""The agent of the client matrix, for gunicorn and uvicorn. server.mjs is the same for Node."""

import zlib

COOKIES = [("Set-Cookie", "b=2"), ("Set-Cookie", "a=1")]


def answer(method, target, host, body):
    if target == "/moved":
        return 307, [("Location", f"http://{host}/landed"), ("Content-Length", "0")], b""
    if target == "/events":
        return 200, [("Content-Type", "text/event-stream")], b"data: first\n\n"
    if target == "/cut":
        return 200, [], b"half"
    if target == "/empty":
        return 204, [], b""
    text = f"{method} {target} {len(body)} {zlib.adler32(body)}".encode()
    status = 404 if target == "/missing" else 200
    return status, [*COOKIES, ("Content-Length", str(len(text)))], b"" if method == "HEAD" else text


def wsgi(environ, start_response):
    target, upload = environ["RAW_URI"], environ["wsgi.input"].read()
    status, headers, body = answer(environ["REQUEST_METHOD"], target, environ["HTTP_HOST"], upload)
    start_response(f"{status} X", headers)
    yield body
    if target == "/events":
        environ["gunicorn.socket"].recv(1)
    if target == "/cut":
        raise RuntimeError("cut on purpose")


async def asgi(scope, receive, send):
    target = (scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")).decode()
    parts = [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    host, body = dict(scope["headers"])[b"host"].decode(), b"".join(part.get("body", b"") for part in parts)
    status, headers, body = answer(scope["method"], target, host, body)
    headers = [(name.encode(), value.encode()) for name, value in headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": target in ("/events", "/cut")})
    if target == "/events":
        await receive()
