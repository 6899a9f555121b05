"""Makes docs/images/web.png from a real mesh. Run: PYTHONPATH=tests python tests/web/screenshot.py"""

import contextlib
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from durable.support import QUICK, post
from harness import ROOT, Mesh, Reply
from web.browser import chromium

SECONDS = 64


def shop(mesh):
    """Starts a small shop's agents, and gives their sidecars by name."""
    sidecars, began = {}, time.monotonic()

    def call(caller, recipient, action):
        return sidecars[caller].call("POST", f"/agent/{recipient}/v1/{action}", json={"sku": "P1001"})

    def work(milliseconds):
        time.sleep(random.lognormvariate(0, 0.4) * milliseconds / 1000)
        return {"ok": True}

    def orders(request):
        call("orders", "inventory", "reserve")
        call("orders", "planner", "plan")
        if random.random() < 0.6:
            call("orders", "billing", "charge")
        if random.random() < 0.4:
            sidecars["orders"].call("POST", "/topic/orders/placed", json={})
        return work(2)

    def planner(request):
        if request.target == "/plan" and random.random() < 0.5:
            call("planner", "reviewer", "review")
        return work(6)

    def reviewer(request):
        if random.random() < 0.3:
            post(sidecars["reviewer"], "revise", to="agent://planner/v1")
        return work(10)

    def billing(request):
        # It has a bad quarter of each minute.
        is_bad = 25 < (time.monotonic() - began) % 60 < 40
        work(70 if is_bad else 15)
        return Reply(500 if request.target == "/refund" or random.random() < (0.6 if is_bad else 0.04) else 200, {})

    def serve(name, answer, **config):
        sidecars[name] = mesh.sidecar(name, mesh.agent(answer), delivery=QUICK | {"max_attempts": 3}, **config)

    serve("mailer", lambda request: work(5), subscribe={"topic://orders/placed": None})
    for _ in range(2):
        serve("inventory", lambda request: work(3))
    for answer in [planner, reviewer, billing, orders]:
        serve(answer.__name__, answer)
    sidecars["storefront"] = mesh.sidecar("storefront")
    return sidecars


@contextlib.contextmanager
def customers(storefront):
    done = threading.Event()

    def buy():
        while not done.wait(random.expovariate(3)):
            storefront.call("POST", "/agent/orders/v1/place", json={"sku": "P1001"})

    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            pool.submit(buy)
        try:
            yield
        finally:
            done.set()


def main():
    with tempfile.TemporaryDirectory() as folder, Mesh(Path(folder)) as mesh, chromium() as browser:
        sidecars = shop(mesh)
        for number in [1041, 1077]:
            post(sidecars["orders"], "refund", to="agent://billing/v1", message_id=f"refund-{number}")
        with customers(sidecars["storefront"]):
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            page.goto(f"http://{sidecars['orders'].admin}/")
            page.wait_for_timeout(SECONDS * 1000)
            peers = page.get_by_role("region", name="Peers").bounding_box()
            clip = {"x": 0, "y": 0, "width": 1280, "height": peers["y"] + peers["height"] + 13}
            page.screenshot(path=ROOT / "docs/images/web.png", clip=clip, full_page=True)


if __name__ == "__main__":
    main()
