"""An agent that knows nothing of envelopes. Only OpenTelemetry's own instrumentation sets its calls' headers.

/a/b/c calls the agent `a` with /b/c, and /a/b/again calls `a` with /b/a/again. It answers with the headers that it
and all later agents got, or with the error that it got.
"""

import json
import sys
import urllib.error
import urllib.request
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

from opentelemetry import trace
from opentelemetry.instrumentation.urllib import URLLibInstrumentor
from opentelemetry.instrumentation.wsgi import OpenTelemetryMiddleware
from opentelemetry.sdk.trace import TracerProvider

PORT, SIDECAR = int(sys.argv[1]), sys.argv[2]


def application(environ, start_response):
    headers = {name[5:].lower().replace("_", "-"): value for name, value in environ.items() if name.startswith("HTTP_")}
    status, answer = 200, [headers]
    if route := [name for name in environ["PATH_INFO"].split("/") if name]:
        callee, *rest = route
        if rest[-1:] == ["again"]:
            rest.insert(-1, callee)
        try:
            with urllib.request.urlopen(f"{SIDECAR}/agent/{callee}/v1/{'/'.join(rest)}") as response:
                answer += json.load(response)
        except urllib.error.HTTPError as error:
            status, answer = error.code, json.load(error)
    start_response(f"{status} Done", [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]


class Server(ThreadingMixIn, WSGIServer):
    pass


trace.set_tracer_provider(TracerProvider())
URLLibInstrumentor().instrument()
make_server("127.0.0.1", PORT, OpenTelemetryMiddleware(application), Server).serve_forever()
