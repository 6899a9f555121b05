"""What only one broker does."""

import contextlib
import threading

import pulsar
import pytest
from brokers import servers
from brokers.conftest import Fleet, on
from durable.support import let_pass, marks, payloads, post, post_all, reaches
from harness import Reply, wait_for
from harness.link import Link

pytestmark = pytest.mark.servers
TRUSTED = {"trusted": True}


def compressible(name):
    return f"{name} " * 500


@pytest.mark.parametrize(
    ("fleet", "shard"),
    [("nats", ".S3"), ("amqp", ""), ("amqp4", ""), ("amqp4", ".S3"), ("kafka", ""), ("pulsar", "")],
    indirect=["fleet"],
)
def test_a_message_whose_broker_header_is_not_text_runs_marked_and_holds_up_no_other(fleet, shard):
    stock = fleet.receiver(broker=TRUSTED | {"prefetch": 1})
    fleet.server.post_with_binary_header(fleet.queue + shard, fleet.document("odd"))
    fleet.server.post(fleet.queue + shard, fleet.document("next"))
    wait_for(lambda: sorted(payloads(stock)) == ["next", "odd"], "both", seconds=60)
    assert marks(stock)[payloads(stock).index("odd")]


@on("nats")
def test_a_message_whose_headers_look_like_the_servers_status_holds_up_no_other(fleet):
    stock, statuses = fleet.receiver(broker=TRUSTED), [100, 404, 408, 409, 503]
    for status in statuses:
        fleet.server.post_with_headers(fleet.queue + ".S3", fleet.document(status), b"NATS/1.0 %d\r\n\r\n" % status)
    wait_for(lambda: payloads(stock) == statuses, "all of them")


@on("kafka")
def test_partitions_that_were_paused_at_a_rebalance_are_read_again(fleet):
    release = threading.Event()
    first, orders = fleet.receiver(lambda _: release.wait(60) and {}, broker={"prefetch": 1}), fleet.sender()
    held = post(orders, payload="held", to=fleet.stock)
    wait_for(lambda: first.requests, "the message")
    # A reader pauses after a second without room, and hears of a rebalance with its next heartbeat.
    let_pass(1.5)
    second = fleet.receiver()
    let_pass(2)
    release.set()
    reaches(orders, held)
    assert second.sidecar.stop() == 0
    for location in post_all(orders, range(16), to=fleet.stock):
        reaches(orders, location)


@on("kafka")
def test_kafka_records_of_every_codec_are_read(fleet):
    stock, codecs = fleet.receiver(broker=TRUSTED), ["gzip", "lz4", "snappy", "zstd"]
    for codec in codecs:
        fleet.server.post(fleet.queue, fleet.document(compressible(codec)), compression=codec)
    wait_for(lambda: sorted(payloads(stock)) == list(map(compressible, codecs)), "all four")


@on("amqp4")
@pytest.mark.parametrize(
    ("shard", "id"), [("", "1"), ("", b"\xff"), (".S3", "1")], ids=["unordered", "binary property", "shard"]
)
def test_a_message_outlasts_rabbitmqs_delivery_limit(fleet, shard, id):
    assert fleet.receiver(broker=TRUSTED).sidecar.stop() == 0
    fleet.server.post(fleet.queue + shard, fleet.document("kept"), correlation_id=id)
    for _ in range(18):
        fleet.server.give_back(fleet.queue + shard)
    for number in range(4):
        busy = fleet.receiver(lambda _: Reply(503), broker=TRUSTED, state_dir=f"lost-{number}")
        wait_for(lambda: busy.requests, "the message")  # noqa: B023
        busy.sidecar.kill()
    stock = fleet.receiver(broker=TRUSTED, state_dir="last")
    wait_for(lambda: stock.requests, "the message")
    assert (payloads(stock), marks(stock)) == (["kept"], [True])


@on("amqp")
def test_a_message_that_no_queue_takes_is_published_again_among_others_that_are_confirmed(fleet):
    stock, other, orders = fleet.receiver(), fleet.receiver(name="other"), fleet.sender()
    reaches(orders, post(orders, payload=0, to=fleet.stock))
    for number in range(1, 4):
        fleet.server.unbind(fleet.queue)
        others = post_all(orders, range(10), to=fleet.stock.replace("stock", "other"))
        for location in [post(orders, payload=number, to=fleet.stock), *others]:
            reaches(orders, location)
    assert (payloads(stock), len(other.requests)) == ([0, 1, 2, 3], 30)


@on("amqp")
def test_a_subscription_that_ends_while_it_starts_a_consumer_holds_up_no_session(fleet):
    with contextlib.closing(Link(f"127.0.0.1:{fleet.server.port}")) as link:
        stock = fleet.receiver(broker=TRUSTED | {"amqp": f"amqp://{link.address}"})
        # basic.consume, which follows each message of a shard.
        link.hold_after = b"\x00\x3c\x00\x14\x00\x00"
        fleet.server.post(fleet.queue + ".S3", fleet.document("first"))
        wait_for(lambda: not link.flowing.is_set(), "the next consumer")
        stock.stop()
        wait_for(lambda: stock.sidecar.logs("the agent is down"))
        link.flowing.set()
        stock.start()
        wait_for(lambda: len(stock.sidecar.logs("consuming")) >= 4, "the subscriptions")
        fleet.server.post(fleet.queue + ".S3", fleet.document("second"))
        wait_for(lambda: payloads(stock) == ["first", "second"], "the second message")


def test_a_session_keeps_to_one_partition_of_a_pulsar_topic(mesh, tmp_path):
    with contextlib.closing(servers.Pulsar(tmp_path, partitions=4)) as server:
        server.start()
        fleet = Fleet(mesh, server)
        orders = fleet.sender()
        locations = post_all(orders, range(24), to=fleet.stock, session_id="s")
        reaches(orders, locations[-1], "delivered")
        stock = fleet.receiver()
        for location in locations:
            reaches(orders, location)
        assert payloads(stock) == list(range(24))


@on("pulsar")
def test_a_batch_is_acknowledged_only_once_all_its_members_are(fleet):
    release = threading.Event()
    first = fleet.receiver(lambda request: (request.json != 1 or release.wait(60)) and {}, broker=TRUSTED)
    replies = f"a2a.reply.legacy-{fleet.tag}.main"
    fleet.server.post_batch(fleet.queue, [fleet.document(number, reply_to=replies) for number in range(3)])
    wait_for(lambda: first.sidecar.metric("broker_messages_total", event="published") == 2, "two replies")
    let_pass(0.5)
    first.sidecar.kill()
    release.set()

    second = fleet.receiver(broker=TRUSTED, state_dir="second")
    wait_for(lambda: 1 in payloads(second), "the unfinished member")
    wait_for(lambda: second.sidecar.metric("broker_messages_total", event="published") == 3, "all replies")
    assert all(marks(second)) and second.sidecar.stop() == 0
    assert fleet.server.fetch(fleet.queue) is None


@on("pulsar")
def test_pulsar_messages_and_batches_of_every_codec_are_read(fleet):
    stock, sent = fleet.receiver(broker=TRUSTED | {"prefetch": 2}), []
    for codec in ["LZ4", "ZLib", "ZSTD", "SNAPPY"]:
        options = {"compression_type": getattr(pulsar.CompressionType, codec)}
        sent += [compressible(f"{codec}{number}") for number in range(4)]
        one, *batch = map(fleet.document, sent[-4:])
        fleet.server.post(fleet.queue, one, **options)
        fleet.server.post_batch(fleet.queue, batch, **options)
    wait_for(lambda: sorted(payloads(stock)) == sorted(sent), "all of them")


@on("pulsar")
def test_a_pulsar_message_that_decompresses_past_the_limit_is_a_dead_letter(fleet):
    stock = fleet.receiver(broker=TRUSTED | {"prefetch": 1, "max_message": "64KiB"})
    fleet.server.post(fleet.queue, fleet.document("x" * 100_000), compression_type=pulsar.CompressionType.ZSTD)
    fleet.server.post(fleet.queue, fleet.document("small"))
    _, cause = wait_for(lambda: fleet.server.fetch(fleet.dead), "the dead letter")
    assert cause.startswith("too_large")
    wait_for(lambda: payloads(stock) == ["small"], "the next message")


def test_an_unsigned_repeat_is_marked_though_nats_has_forgotten_its_delivery(mesh, tmp_path):
    with contextlib.closing(servers.Nats(tmp_path)) as server:
        server.start()
        fleet, release = Fleet(mesh, server), threading.Event()
        first = fleet.receiver(lambda _: release.wait(60), broker=TRUSTED)
        server.post(fleet.queue, fleet.document("repeated"))
        wait_for(lambda: first.requests, "the first delivery")
        first.sidecar.kill()
        release.set()
        server.post(fleet.queue, fleet.document("new"))
        server.kill()
        server.start()
        server.forget_deliveries(fleet.queue, f"stock-{fleet.tag}")

        second = fleet.receiver(broker=TRUSTED, state_dir=str(tmp_path / "another"))
        wait_for(lambda: len(second.requests) == 2, "both messages")
        assert marks(first) == [False]
        assert dict(zip(payloads(second), marks(second), strict=True)) == {"repeated": True, "new": False}


def test_a_shard_goes_on_after_a_crash_of_nats_has_undone_an_acknowledgement(mesh, tmp_path):
    (tmp_path / "server").mkdir()
    with contextlib.closing(servers.Nats(tmp_path / "server")) as server:
        server.start()
        fleet, ends = Fleet(mesh, server), {"/older": threading.Event(), "/work": threading.Event()}
        stock, orders = fleet.receiver(lambda request: ends[request.target].wait(120) and {}), fleet.sender()
        # The server itself forgets a delivery that is older than all of the stream.
        post(orders, "older", to=fleet.stock)
        wait_for(lambda: stock.requests, "the older message")
        first = post(orders, to=fleet.stock, session_id="s")

        def saved():
            files = server.folder.glob(f"data/jetstream/*/streams/*stock-{fleet.tag}_v1/obs/*_S*/o.dat")
            return {file: state for file in files if any((state := file.read_bytes())[2:])}

        pending = wait_for(saved, "the server to save its delivery")
        ends["/work"].set()
        reaches(orders, first)
        wait_for(lambda: server.stored(fleet.queue) == 1, "the message's deletion")
        # Cleanly, so that only what is put back below is undone.
        server.process.terminate()
        server.process.wait()
        for file, state in pending.items():
            file.write_bytes(state)
        server.start()
        reaches(orders, post(orders, to=fleet.stock, session_id="s"))
        ends["/older"].set()


@on("nats")
@pytest.mark.parametrize(("record", "broker"), [("seen", {}), ("delivered", TRUSTED)])
def test_a_message_is_not_marked_for_its_own_entry_whose_confirmation_was_lost(fleet, record, broker):
    address = f"a2a.{record}.stock-{fleet.tag}"
    stream = {"name": address.replace(".", "_"), "subjects": [f"{address}.*"]}
    fleet.server.make_stream(**stream, no_ack=True)
    stock, orders = fleet.receiver(broker=broker), fleet.sender(broker=broker)
    location = post(orders, to=fleet.stock)
    wait_for(lambda: fleet.server.stored(address) == 1, "the entry")
    fleet.server.change_stream(**stream, no_ack=False)
    reaches(orders, location)
    assert stock.sidecar.logs("a consumed message waits") and marks(stock) == [False]


def test_a_nats_cluster_loses_nothing_and_goes_on_when_its_leader_is_killed(mesh, tmp_path):
    with contextlib.closing(servers.NatsCluster(tmp_path)) as cluster:
        cluster.start()
        fleet, release = Fleet(mesh, cluster), threading.Event()
        stock, orders = fleet.receiver(lambda request: release.wait(90) and [request.json]), fleet.sender()
        locations = post_all(orders, range(20), to=fleet.stock)
        locations += post_all(orders, range(20, 30), to=fleet.stock, session_id="s")
        for location in locations:
            reaches(orders, location, "delivered")

        cluster.leader(fleet.queue).kill()
        release.set()
        locations += post_all(orders, range(30, 40), to=fleet.stock, session_id="s")
        assert [reaches(orders, location)["reply"]["payload"] for location in locations] == [[n] for n in range(40)]
        assert sorted(payloads(stock)) == list(range(40))
        assert [number for number in payloads(stock) if number >= 20] == list(range(20, 40))
