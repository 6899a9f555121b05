"""The client of the matrix for curl, requests and httpx; its first argument says which.

Each further argument is `METHOD URL SIZE`, where a negative size asks for a chunked body. For each, all the
clients print `STATUS|COOKIES|FIRST LINE`, or `failed`. Of /events they read only that line.
"""

import subprocess
import sys


def with_requests():
    import requests

    session = requests.Session()

    def call(method, url, body, is_chunked):
        with session.request(method, url, data=iter([body]) if is_chunked else body, stream=True) as response:
            line = next(response.iter_lines()).decode() if url.endswith("/events") else response.text
            return response.status_code, response.raw.headers.getlist("set-cookie"), line

    return call, requests.RequestException


def with_httpx():
    import httpx

    client = httpx.Client(follow_redirects=True, timeout=None)

    def call(method, url, body, is_chunked):
        with client.stream(method, url, content=iter([body]) if is_chunked else body) as response:
            line = next(response.iter_lines()) if url.endswith("/events") else response.read().decode()
            return response.status_code, response.headers.get_list("set-cookie"), line

    return call, httpx.TransportError


def with_curl():
    def call(method, url, body, is_chunked):
        options = ["--head"] if method == "HEAD" else ["--include", "--request", method]
        options += ["--upload-file", "-"] if is_chunked else ["--data-binary", "@-"] if body else []
        argv = ["curl", "--disable", "--silent", "--location", "--no-buffer", *options, url]
        if url.endswith("/events"):
            with subprocess.Popen(argv, stdout=subprocess.PIPE) as curl:
                output = b"".join([*iter(curl.stdout.readline, b"\r\n"), b"\r\n", curl.stdout.readline()])
                curl.kill()
        else:
            output = subprocess.run(argv, input=body, stdout=subprocess.PIPE, check=True).stdout
        *_, head, text = output.decode().split("\r\n\r\n")
        cookies = [line.split(": ")[1] for line in head.splitlines() if line.lower().startswith("set-cookie")]
        return head.split()[1], cookies, text.strip()

    return call, subprocess.CalledProcessError


call, failure = {"curl": with_curl, "requests": with_requests, "httpx": with_httpx}[sys.argv[1]]()
for step in sys.argv[2:]:
    method, url, size = step.split()
    try:
        status, cookies, line = call(method, url, b"x" * abs(int(size)), int(size) < 0)
        print(f"{status}|{','.join(cookies)}|{line}")
    except failure:
        print("failed")
