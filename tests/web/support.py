"""What several of these tests share."""

import re

from durable.support import STOCK
from harness import wait_for

# Markup, a quote for each context, and characters that a URL gives a meaning.
HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;/?#%41"
STEPS = {
    "reserve": {"call": STOCK, "action": "reserve", "compensate": {"action": "release", "input": {"sku": "'P1'"}}},
    "charge": {"needs": ["reserve"], "call": STOCK, "action": "charge"},
}


def start(orders, key, state):
    """Starts a run of the workflow `place`, and waits for its state."""
    started = orders.call("POST", "/api/v1/workflows/place", json={"note": HOSTILE}, headers={"Idempotency-Key": key})
    wait_for(lambda: orders.call("GET", started.headers["location"]).json["state"] == state, f"a run that is {state}")


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def rows(within, *texts):
    """The rows of a table's body that have all these texts."""
    found = within.locator("tbody tr:not(.below)")
    for text in texts:
        found = found.filter(has_text=text)
    return found


def summary(page):
    """The present state of a list or a run, beside the buttons that change all of it."""
    return page.locator(".bulk").get_by_role("status")


def tile(page, title):
    return page.locator(".tile", has=page.get_by_role("heading", name=title)).locator("b")


def tab(page, title):
    return page.get_by_role("navigation").get_by_role("link", name=re.compile(f"^{title}"))


def answer_dialog(page, accept):
    page.once("dialog", lambda dialog: dialog.accept() if accept else dialog.dismiss())
