"""The store's file: its growth, its lock, its format and its disk."""

import contextlib
import sqlite3

import pytest
from durable.disk import small_disk
from durable.support import STOCK, emptied, marks, post, post_all, reaches, status
from harness import wait_for


def pages(sidecar, folder):
    """The store's size, without its log, which has a bound of its own."""
    sidecar.kill()
    with contextlib.closing(sqlite3.connect(folder / "store.db")) as store:
        assert [store.execute(f"SELECT * FROM {t}").fetchall() for t in ["outbox", "inbox", "blobs"]] == [[]] * 3
        return store.execute("PRAGMA page_count").fetchone()[0]


def test_finished_messages_are_forgotten_and_the_file_stops_growing(mesh):
    delivery, sizes = {"dedup_window": "100ms"}, []
    stock = mesh.serve("stock", lambda request: request.json, delivery=delivery, state_dir="stock")
    orders = mesh.sidecar("orders", delivery=delivery, state_dir="orders")
    for _ in range(4):
        locations = post_all(orders, ["x" * 10_000] * 50)
        wait_for(lambda: orders.metric("store_bytes") == 0 == stock.sidecar.metric("store_bytes"), "empty stores")
        assert orders.call("GET", locations[0]).status == 404
        sizes.append([pages(orders, mesh.folder / "orders"), pages(stock.sidecar, mesh.folder / "stock")])
        stock.sidecar.start()
        orders.start()
    # One round's messages take 125 pages.
    assert max(map(max, sizes)) < 250


def test_a_dead_letter_is_never_forgotten(mesh):
    mesh.serve("stock")
    mesh.serve("closed", inbound={"allow": []})
    orders = mesh.sidecar("orders", delivery={"dedup_window": "100ms"})
    dead = post(orders, to="agent://closed")
    reaches(orders, dead, "dead")
    done = post(orders)
    wait_for(lambda: orders.call("GET", done).status == 404, "the sweep")
    assert status(orders, dead)["state"] == "dead"


def test_a_second_sidecar_on_one_folder_is_refused(mesh):
    orders = mesh.sidecar("orders", state_dir="state")
    second = mesh.cli("run", "--config", orders.file)
    assert second.returncode != 0 and "another sidecar is using" in second.stderr
    post(orders)


def test_the_store_is_private(mesh):
    post(mesh.sidecar("orders", state_dir="state"))
    files = [mesh.folder / "state", *mesh.folder.glob("state/store.*")]
    assert [file.stat().st_mode & 0o077 for file in files] == [0, 0, 0]


def sql(statement):
    def run(file):
        with contextlib.closing(sqlite3.connect(file)) as store:
            store.execute(statement)

    return run


def overwrite(offset):
    def run(file):
        sql("PRAGMA wal_checkpoint(TRUNCATE)")(file)
        with file.open("r+b") as store:
            store.seek(offset)
            store.write(b"\x55" * 4096)

    return run


def cut_short(file):
    sql("PRAGMA wal_checkpoint(TRUNCATE)")(file)
    file.write_bytes(file.read_bytes()[:10_000])


@pytest.mark.parametrize(
    "harm, cause",
    [
        pytest.param(sql("PRAGMA user_version = 2"), "has format 2", id="newer"),
        pytest.param(sql("PRAGMA application_id = 7"), "is not a sidecar's", id="foreign"),
        pytest.param(overwrite(0), "is damaged", id="header"),
        pytest.param(overwrite(4 * 4096), "is damaged", id="page"),
        pytest.param(cut_short, "is damaged", id="short"),
        pytest.param(lambda file: file.write_bytes(b""), "is damaged", id="emptied"),
    ],
)
def test_a_store_that_cannot_be_used_is_refused_and_left_as_it_is(mesh, harm, cause):
    def contents():
        return {file.name: data for file in (mesh.folder / "state").iterdir() if (data := file.read_bytes())}

    orders = mesh.sidecar("orders", state_dir="state")
    post(orders)
    orders.kill()
    harm(mesh.folder / "state/store.db")
    before, result = contents(), mesh.cli("run", "--config", orders.file)
    assert result.returncode != 0 and cause in result.stderr and "state/store.db" in result.stderr
    assert contents() == before


def fill(sender, payload):
    """Sends until it is refused, and gives the Locations of the rest."""
    locations = []
    while (response := sender.send(STOCK, "slow", payload, requires_ack=True)).status == 202:
        locations.append(response.headers["location"])
    assert (response.status, response.error) == (503, "store_full")
    return locations


@pytest.mark.servers
def test_a_backlog_that_fills_the_disk_drains_and_makes_room_again(mesh):
    with small_disk(mesh.folder / "disk") as disk:
        orders = mesh.sidecar("orders", state_dir=str(disk.path))
        for _ in range(2):
            # The drain may have used up the reserve, and then new messages are refused for a second.
            locations = wait_for(lambda: fill(orders, "x" * 100_000), "room")
            assert len(locations) > 10
            stock = mesh.serve("stock")
            emptied(orders)
            assert marks(stock) == [False] * len(locations)
            stock.sidecar.stop()


@pytest.mark.servers
def test_a_message_larger_than_the_reserve_ends_and_is_erased_on_a_disk_that_others_have_filled(mesh):
    with small_disk(mesh.folder / "disk") as disk:
        orders = mesh.sidecar("orders", state_dir=str(disk.path))
        assert orders.send(STOCK, "x", "secret" * 400_000, requires_ack=True).status == 202
        wait_for(lambda: (disk.path / "store.db-wal").stat().st_size == 0)
        disk.fill()
        mesh.serve("stock")
        emptied(orders)
        wait_for(lambda: not any(b"secret" in file.read_bytes() for file in disk.path.glob("store.db*")))


@pytest.mark.servers
def test_a_disk_that_others_fill_refuses_messages_but_records_outcomes_and_serves_calls(mesh, stall):
    mesh.serve("stock", lambda request: [stall(request), "x" * 10_000])
    with small_disk(mesh.folder / "disk") as disk:
        orders = mesh.sidecar("orders", state_dir=str(disk.path))
        locations = post_all(orders, range(20), "slow")
        disk.fill()
        locations += fill(orders, 1)
        assert orders.send(STOCK, "direct").status == 200
        stall.release()
        emptied(orders)
        orders.kill()
        assert {status(orders.start(), locations[0])["state"], status(orders, locations[-1])["state"]} == {"completed"}
        disk.free()
        wait_for(lambda: orders.send(STOCK, "work", requires_ack=True).status == 202, "room")


@pytest.mark.servers
def test_a_sidecar_that_starts_on_a_full_disk_serves_calls(mesh):
    mesh.serve("stock")
    with small_disk(mesh.folder / "disk") as disk:
        disk.fill()
        orders = mesh.sidecar("orders", state_dir=str(disk.path))
        assert orders.send(STOCK, "work").status == 200
        assert orders.send(STOCK, "work", requires_ack=True).error == "not_durable"
        orders.kill()
        disk.free()
        reaches(orders.start(), post(orders))
