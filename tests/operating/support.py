"""The operator's commands and the admin API, as the tests use them."""

import http.client
import json
import re

from harness import BINARY, fetch, wait_for

STOCK = "agent://stock/v1"
# Colour, a title, a C1 control, a reversal of direction, and a forged line.
HOSTILE = "a\x1b[31m\x1b]0;x\x07\x9b2J\u202e\r\nb"


def is_harmless(text):
    return not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", text)


def get(sidecar, target):
    response = fetch(sidecar.admin, "GET", target)
    assert response.status == 200, response.body
    return response.json


def command(sidecar, *arguments, status=0):
    """What a command for `sidecar` prints."""
    result = sidecar.mesh.cli(*arguments, "--admin", sidecar.admin)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def peer(sidecar, name=STOCK, side="outbound"):
    return next((row for row in get(sidecar, "/status")["peers"] if (row["side"], row["peer"]) == (side, name)), None)


def row(text, first):
    """The cells of the line of a table that starts with `first`."""
    return next(cells for line in text.splitlines() if (cells := re.split(r"\s\s+", line.strip()))[0] == first)


class Tap:
    """A watcher on the admin API, which reads only when it is asked to."""

    def __init__(self, sidecar, query=""):
        self.connection = http.client.HTTPConnection(sidecar.admin, timeout=60)
        self.connection.request("GET", f"/tap?{query}")
        self.response = self.connection.getresponse()
        assert self.next()["event"] == "watching"

    def next(self):
        return json.loads(self.response.readline())

    def close(self):
        self.response.close()
        self.connection.close()


def tap_command(sidecar, *arguments):
    """Starts `tap`, and gives a function that waits for its end and gives its lines."""
    process = sidecar.mesh.spawn(BINARY, "tap", "--admin", sidecar.admin, *arguments)
    wait_for(lambda: "watching" in process.log.read_text(), "the tap's start")

    def lines(status=0):
        assert process.wait(60) == status
        return process.log.read_bytes().decode().split("\n")[1:-1]

    return lines
