"""Listing a million waiting messages: how long a page takes, and how much the listing slows their delivery."""

import json
import time
from collections.abc import Iterator

from backlog import LARGE, fill
from durable import completed
from figures import Figure, at_least, print_figures, print_targets, take_turns
from load import start_agent
from rig import Failed, Rig, free_port, wait_for
from sidecars import Sidecar, request

CALLEE = "listed"
PAGE = 1000
# The most that a sidecar makes a page wait for the one before it, in seconds.
LONGEST_PAUSE = 2
ROUNDS, WINDOW_SECONDS = 9, 3.0


def page(admin: int, after: str | None) -> tuple[int, str | None]:
    """How many messages the page has, and its `next`."""
    status, body = request(admin, "GET", f"/messages?limit={PAGE}" + (f"&after={after}" if after else ""))
    if status != 200:
        raise Failed(f"a page was refused: {body[:1000]!r}")
    answer = json.loads(body)
    return len(answer["messages"]), answer["next"]


def pages(admin: int) -> Iterator[tuple[int, str | None]]:
    """The whole list, as fast as the sidecar gives it, again and again."""
    after = None
    while True:
        count, after = page(admin, after)
        yield count, after


def page_times(admin: int, messages: int) -> dict[str, list[float]]:
    """Lists every message once. Then times the first page and the last full one, in milliseconds."""
    listed, cursors = 0, []
    for count, after in pages(admin):
        listed += count
        if after is None:
            break
        cursors.append(after)
    if listed != messages:
        raise Failed(f"{listed} of {messages} messages were listed")

    def milliseconds(after: str | None) -> float:
        time.sleep(LONGEST_PAUSE)
        start = time.monotonic()
        page(admin, after)
        return 1000 * (time.monotonic() - start)

    return take_turns(5, {"the first page": None, "the last page": cursors[-2]}, milliseconds)


def measure(rig: Rig, messages: int = LARGE) -> None:
    admin = free_port()
    sender = Sidecar(rig, "lister", admin=admin)
    fill(sender, CALLEE, messages)
    page_time = Figure("time", "ms", page_times(admin, messages))

    Sidecar(rig, CALLEE, app={"url": start_agent(rig)})
    wait_for(lambda: completed(sender), "the first reply", seconds=120, pause=0.05)
    listing = pages(admin)

    def window(is_listing: bool) -> tuple[float, float]:
        """The messages that are delivered and listed in a second."""
        before, listed, start = completed(sender), 0, time.monotonic()
        if not is_listing:
            time.sleep(WINDOW_SECONDS)
        while time.monotonic() - start < WINDOW_SECONDS:
            listed += next(listing)[0]
        delivered, elapsed = completed(sender) - before, time.monotonic() - start
        if sender.metric("outbox_backlog") == 0:
            raise Failed("the backlog ran out before the last round")
        return delivered / elapsed, listed / elapsed

    samples = take_turns(ROUNDS, {"while listing": True, "alone": False}, window)
    delivered = Figure.of("delivered", "/s", samples, lambda rates: rates[0])
    print_figures(f"{messages:,} waiting messages", page_time)
    print_figures("delivery", delivered, Figure.of("listed", "/s", samples, lambda rates: rates[1]))
    print_targets(
        page_time.ratio("the last page", "the first page"), delivered.ratio("while listing", "alone", at_least(0.9))
    )
