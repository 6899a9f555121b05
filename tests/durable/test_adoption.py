"""In the local mesh, another sidecar of the agent takes over from a replica that does not return."""

import os
import shutil

from core.support import targets
from durable.support import STOCK, dead_letters, emptied, in_turn, marks, payloads, post, post_all, reaches, status
from harness import Reply, wait_for
from workflows.support import Run

TOOK_OVER = "took over the store of a stopped replica"


def folders(mesh):
    """Unlike `glob`, `os.walk` passes over a folder that a sidecar renames meanwhile."""
    walked = os.walk(mesh.folder / "home/state/orders")
    return sorted(folder.partition("/v1/")[2] for folder, _, files in walked if "store.db" in files)


def test_all_that_a_replica_left_goes_on_at_the_one_that_starts(mesh, stall):
    def answer(request):
        return {"/promise": Reply(202), "/fail": Reply(500)}.get(request.target) or stall(request)

    steps = {
        "a": {"call": STOCK, "action": "first"},
        "b": {"call": STOCK, "action": "slow", "needs": ["a"], "timeout": "5m"},
        "c": {"call": STOCK, "action": "last", "needs": ["b"], "input": "steps.a"},
    }
    stock = mesh.serve("stock", answer, delivery={"max_attempts": 1})
    first, second = (mesh.sidecar("orders", workflows={"w": {"steps": steps}}) for _ in range(2))
    own, run = Run(first, id="r1"), Run(second, id="r2")
    run.reaches(b="running")
    done, promised, dead = (post(second, action, message_id=action) for action in ["work", "promise", "fail"])
    for location, state in [(done, "completed"), (promised, "accepted"), (dead, "dead")]:
        reaches(second, location, state)
    post_all(first, "ab", to="agent://audit", session_id="s")
    pending = post_all(second, range(20), to="agent://audit", session_id="s")
    wait_for(lambda: targets(stock).count("/slow") == 2, "both steps")
    first.kill()
    second.kill()

    audit = mesh.serve("audit")
    first.start()
    assert wait_for(lambda: first.logs(TOOK_OVER), "the takeover", seconds=60)[0]["messages"] == 21
    reaches(first, pending[-1])
    assert (payloads(audit), any(marks(audit))) == (["a", "b", *range(20)], False)
    assert status(first, done)["reply"]["payload"] == {"target": "/work"}
    assert [letter["message_id"] for letter in dead_letters(first).json] == ["fail"]
    assert stock.sidecar.send("agent://orders/v1", "promise_response", 7, correlation_id="promise").status == 200
    assert status(first, promised)["reply"]["payload"] == 7
    stall.release()
    run.sidecar = first
    own.ends("completed")
    assert all(0 <= step["started_ms"] < 300_000 for step in run.ends("completed")["steps"].values())
    assert [request.json for request in stock.requests if request.target == "/last"] == [{"target": "/first"}] * 2
    assert targets(stock).count("/slow") == 2
    wait_for(lambda: folders(mesh) == ["0"], "the old folder's removal")

    dead_letters(first, method="DELETE")
    first.reload(delivery={"dedup_window": "100ms"})
    wait_for(lambda: first.metric("store_bytes") < 3000, "a store that holds only the two runs")


def test_a_store_that_is_in_use_or_has_nothing_to_do_is_left_alone(mesh):
    mesh.serve("stock")
    first, running, finished, stopped = (mesh.sidecar("orders") for _ in range(4))
    done = post(finished)
    reaches(finished, done)
    waiting = post(running, to="agent://audit")
    post(stopped, to="agent://audit")
    finished.kill()
    stopped.kill()
    wait_for(lambda: len(folders(mesh)) == 3 and first.logs(TOOK_OVER) + running.logs(TOOK_OVER), seconds=60)
    assert folders(mesh) == ["0", "1", "2"]
    assert (status(running, waiting)["state"], status(finished.start(), done)["state"]) == ("sending", "completed")


def test_a_takeover_that_a_crash_has_cut_short_is_finished_once(mesh):
    first, second = mesh.sidecar("orders"), mesh.sidecar("orders")
    location = post(second)
    first.kill()
    second.kill()
    slots = mesh.folder / "home/state/orders/v1"
    (slots / "1").rename(mesh.folder / "claimed")
    # It stops once before the merge, and once after.
    for _ in range(2):
        shutil.copytree(mesh.folder / "claimed", slots / "0/adopting")
        first.start()
        wait_for(lambda: folders(mesh) == ["0"], "the old folder's removal")
        assert (first.metric("outbox_backlog"), status(first, location)["state"]) == (1, "sending")
        first.kill()
    stock = mesh.serve("stock")
    emptied(first.start())
    assert marks(stock) == [False]


def test_a_message_that_its_caller_sent_to_both_replicas_stays_one(mesh):
    stock = mesh.serve("stock", in_turn(Reply(500), "done"), delivery={"max_attempts": 1})
    first, second = mesh.sidecar("orders"), mesh.sidecar("orders")
    reaches(second, post(second, message_id="dead there"), "dead")
    reaches(second, post(second, message_id="done there"))
    stock.sidecar.stop()
    post(second, message_id="unsent there")
    second.kill()
    # Another store, which knows of none of them.
    other = mesh.sidecar("stock", stock, state_dir="other")
    locations = [post(first, message_id=id) for id in ["dead there", "unsent there"]]
    emptied(first)
    other.stop()
    locations.append(post(first, message_id="done there"))
    wait_for(lambda: first.logs(TOOK_OVER), "the takeover", seconds=60)
    for done in (status(first, location) for location in locations):
        assert (done["state"], done["reply"]["payload"], "copies" in done) == ("completed", "done", False)
    assert (first.metric("outbox_backlog"), dead_letters(first).json, len(stock.requests)) == (0, [], 4)
