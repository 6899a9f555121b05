"""The four brokers on loopback, each with its own plain client. All have the same methods:

`config` is an entry for `brokers`. `kill` and `start` keep what is stored. `post` publishes a document and
`fetch` takes one, with the text of its `sidecar-error` header, or gives None.
"""

import asyncio
import base64
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import confluent_kafka
import nats
import pika
import pulsar
import pulsar_lite
from brokers.pulsar_relay import BACK, NOT_TEXT, Relay
from harness import ROOT, free_port, listening, program, wait_for


class Server:
    host = "127.0.0.1"

    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None

    def spawn(self, *argv, env=None):
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, argv)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | (env or {}),
                start_new_session=True,
            )
        wait_for(lambda: listening(self.port, self.host) or self.process.poll() is not None, "the broker", seconds=120)
        assert self.process.poll() is None, (self.folder / "server.log").read_text()

    def kill(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None
            wait_for(lambda: not listening(self.port, self.host), "the broker's end")

    def close(self):
        self.kill()


class Nats(Server):
    def __init__(self, folder, settings="", host=Server.host):
        super().__init__(folder)
        self.host, self.config = host, {"nats": f"nats://{host}:{self.port}"}
        (folder / "nats.conf").write_text(f"listen: {host}:{self.port}\njetstream {{store_dir: data}}\n{settings}")

    def start(self):
        self.spawn(program("nats-server"), "-c", "nats.conf")

    def _run(self, work):
        async def run():
            async with await nats.connect(self.config["nats"]) as client:
                return await work(client.jetstream())

        return asyncio.run(run())

    def post(self, address, document):
        self._run(lambda stream: stream.publish(address, document))

    def fetch(self, address):
        async def fetch(stream):
            with contextlib.suppress(nats.js.errors.NotFoundError, TimeoutError):
                [message] = await (await stream.pull_subscribe(address, address.replace(".", "-"))).fetch(timeout=1)
                await message.ack_sync()
                return message.data, (message.headers or {}).get("sidecar-error")

        return self._run(fetch)

    def post_with_binary_header(self, address, document):
        self.post_with_headers(address, document, b"NATS/1.0\r\nId: \xff\r\n\r\n")

    def post_with_headers(self, address, document, headers):
        line = f'CONNECT {{"headers": true}}\r\nHPUB {address} {len(headers)} {len(headers + document)}\r\n'
        with socket.create_connection(("127.0.0.1", self.port)) as connection, connection.makefile("rb") as lines:
            connection.sendall(line.encode() + headers + document + b"\r\nPING\r\n")
            assert b"PONG\r\n" in lines

    def forget_reader(self, address):
        """Undoes what `fetch` made, which would stand in a sidecar's way."""
        self._run(lambda stream: stream.delete_consumer(address.replace(".", "_"), address.replace(".", "-")))

    def forget_deliveries(self, address, reader):
        """What a crash does to the latest ones: the reader's next are counted from 1 again."""
        self._run(lambda stream: stream.delete_consumer(address.replace(".", "_"), reader))

    def make_stream(self, **config):
        self._run(lambda stream: stream.add_stream(**config))

    def change_stream(self, **config):
        self._run(lambda stream: stream.update_stream(**config))

    def stored(self, address):
        return self._run(lambda stream: stream.stream_info(address.replace(".", "_"))).state.messages

    def first_stored(self, address):
        """The first document that the address ever got, which stays there."""
        return self._run(lambda stream: stream.get_msg(address.replace(".", "_"), 1)).data

    @contextlib.contextmanager
    def overhear(self):
        """Gives all that was published meanwhile, once the block ends."""
        heard = bytearray()
        with socket.create_connection(("127.0.0.1", self.port)) as connection, connection.makefile("rb") as lines:

            def catch_up():
                connection.sendall(b"PING\r\n")
                heard.extend(b"".join(iter(lines.readline, b"PONG\r\n")))

            connection.sendall(b"CONNECT {}\r\nSUB a2a.> 1\r\n")
            catch_up()
            yield heard
            catch_up()


class NatsCluster(Nats):
    """Three nodes."""

    def __init__(self, folder):
        ports = [free_port() for _ in range(3)]
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
        self.nodes = {}
        for name, port in zip(["n1", "n2", "n3"], ports, strict=True):
            (folder / name).mkdir()
            cluster = f"cluster {{name: test, listen: 127.0.0.1:{port}, routes: [{routes}]}}"
            self.nodes[name] = Nats(folder / name, f"server_name: {name}\n{cluster}")
        self.config = {"nats": ",".join(node.config["nats"] for node in self.nodes.values())}

    def start(self):
        for node in self.nodes.values():
            if not node.process:
                node.start()

    def kill(self):
        for node in self.nodes.values():
            node.kill()

    def _run(self, work):
        return next(node for node in self.nodes.values() if node.process)._run(work)

    def leader(self, address):
        """The node that leads the address's stream, once that has three replicas which are up to date."""

        def find():
            with contextlib.suppress(nats.errors.Error, TimeoutError):
                cluster = self._run(lambda stream: stream.stream_info(address.replace(".", "_"))).cluster
                is_whole = [replica.current for replica in cluster.replicas or []] == [True, True]
                return is_whole and self.nodes.get(cluster.leader)

        return wait_for(find, "a leader with two followers", seconds=60)


class Rabbit(Server):
    """It also listens with TLS, where it wants a client certificate, and takes messages of up to 2 MiB."""

    PASSWORD = "p@ss/word"
    SERVER, SETTINGS, PATH = "/usr/lib/rabbitmq/bin/rabbitmq-server", {}, os.environ["PATH"]

    def __init__(self, folder, tls):
        super().__init__(folder)
        self.tls_port, self.mapper_port, self.mapper = free_port(), free_port(), None
        self.config = {"amqp": f"amqp://127.0.0.1:{self.port}", "username": "agents", "password": self.PASSWORD}
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{self.port}",
            "listeners.ssl.1": f"127.0.0.1:{self.tls_port}",
            "distribution.listener.interface": "127.0.0.1",
            "ssl_options.cacertfile": tls["ca"],
            "ssl_options.certfile": tls["cert"],
            "ssl_options.keyfile": tls["key"],
            "ssl_options.verify": "verify_peer",
            "ssl_options.fail_if_no_peer_cert": "true",
            "default_user": "agents",
            "default_pass": self.PASSWORD,
            "max_message_size": 2 << 20,
        } | self.SETTINGS
        (folder / "rabbitmq.conf").write_text("".join(f"{key} = {value}\n" for key, value in settings.items()))
        (folder / "plugins").write_text("[].")

    def start(self):
        # Erlang would otherwise start this as a daemon, which outlives the tests.
        self.mapper = self.mapper or subprocess.Popen(
            [program("epmd"), "-address", "127.0.0.1", "-port", str(self.mapper_port)]
        )
        env = {
            "HOME": self.folder,
            "PATH": self.PATH,
            "ERL_EPMD_PORT": self.mapper_port,
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder,
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none",
        }
        self.spawn(program(self.SERVER), env={k: str(v) for k, v in env.items()})

    def close(self):
        self.kill()
        self.mapper.kill()
        self.mapper.wait()

    def _connect(self):
        credentials = pika.PlainCredentials("agents", self.PASSWORD)
        return pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", self.port, credentials=credentials))

    def post(self, address, document, **properties):
        with self._connect() as connection:
            channel, properties = connection.channel(), pika.BasicProperties(delivery_mode=2, **properties)
            channel.confirm_delivery()
            channel.basic_publish("a2a", address, document, properties, mandatory=True)

    def post_with_binary_header(self, address, document):
        self.post(address, document, correlation_id=b"\xff")

    def fetch(self, address):
        with self._connect() as connection, contextlib.suppress(pika.exceptions.ChannelClosedByBroker):
            method, properties, body = connection.channel().basic_get(address, auto_ack=True)
            return method and (body, (properties.headers or {}).get("sidecar-error"))

    def unbind(self, queue):
        with self._connect() as connection:
            connection.channel().queue_unbind(queue, "a2a", queue)

    def give_back(self, queue):
        """Takes the queue's next message, and leaves without acknowledging it."""
        with self._connect() as connection:
            method, _, _ = next(connection.channel().consume(queue, inactivity_timeout=30))
            assert method, f"{queue} is empty"


class Rabbit4(Rabbit):
    """All its queues are quorum queues, which by default drop a message after 20 deliveries."""

    SERVER = str(ROOT / "target/rabbitmq4/lib/rabbitmq/sbin/rabbitmq-server")
    SETTINGS = {"default_queue_type": "quorum"}
    PATH = f"{ROOT}/target/rabbitmq4/bin:{Rabbit.PATH}"


class Kafka:
    """The mock keeps messages in memory, so `kill` cuts and refuses connections but leaves the process."""

    def __init__(self, folder):
        argv = [sys.executable, Path(__file__).with_name("kafka_mock.py")]
        self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        address = self.process.stdout.readline().strip()
        # The mock takes no request to make a topic, and lets each rebalance take nearly a session's timeout.
        options = {"allow.auto.create.topics": True, "session.timeout.ms": 3000, "heartbeat.interval.ms": 300}
        self.config = {"kafka": address, "options": options}
        self.settings, self.offsets = {"bootstrap.servers": address, "log_level": 0}, {}

    def _tell(self, line):
        print(line, file=self.process.stdin)
        assert self.process.stdout.readline()

    def start(self):
        self._tell("up")

    def kill(self):
        self._tell("down")

    def close(self):
        self.process.kill()
        self.process.wait()

    def post(self, address, document, compression="none", **record):
        producer = confluent_kafka.Producer(self.settings | {"compression.type": compression})
        producer.produce(address, document, **record)
        assert producer.flush(30) == 0

    def post_with_binary_header(self, address, document):
        self.post(address, document, headers=[(b"\xff", b"")])

    def fetch(self, address):
        consumer = confluent_kafka.Consumer(self.settings | {"group.id": "plain", "fetch.wait.max.ms": 10})
        with contextlib.closing(consumer):
            partitions = consumer.list_topics(address, timeout=30).topics[address].partitions
            places = [(address, number, self.offsets.get((address, number), 0)) for number in partitions]
            consumer.assign([confluent_kafka.TopicPartition(*place) for place in places])
            if (message := consumer.poll(1)) is not None and not message.error():
                self.offsets[address, message.partition()] = message.offset() + 1
                return message.value(), dict(message.headers() or []).get("sidecar-error", b"").decode() or None


class Pulsar(Server):
    host = BACK

    def __init__(self, folder, partitions=0):
        super().__init__(folder)
        self.config, self.fetched = {"pulsar": f"pulsar://127.0.0.1:{self.port}"}, {}
        # It would serve them on every interface.
        (folder / "pulsar-lite.toml").write_text(f"default_partitions = {partitions}\n[metrics]\nenabled = false\n")

    def start(self):
        binary = Path(pulsar_lite.__file__).with_name("bin") / "pulsar-lite"
        self.spawn(binary, "--addr", f"{BACK}:{self.port}", "--db-path", self.folder / "data")
        self.relay = Relay(self.port)

    def kill(self):
        if self.process:
            self.relay.close()
        super().kill()

    def _connect(self):
        quiet = pulsar.ConsoleLogger(pulsar.LoggerLevel.Error)
        return contextlib.closing(pulsar.Client(self.config["pulsar"], logger=quiet))

    def post(self, address, document, **options):
        with self._connect() as client:
            client.create_producer(address, **options).send(document)

    def post_with_binary_header(self, address, document):
        with self._connect() as client:
            client.create_producer(address).send(document, properties={"id": NOT_TEXT.decode()})

    def post_batch(self, address, documents, **options):
        batching = {"batching_enabled": True, "batching_max_publish_delay_ms": 60_000}
        with self._connect() as client:
            producer = client.create_producer(address, **batching, **options)
            for document in documents:
                producer.send_async(document, None)
            producer.flush()

    def fetch(self, address):
        fetched = self.fetched.setdefault(address, [])
        fetched.extend([] if fetched else self._drain(address))
        return fetched.pop(0) if fetched else None

    def _drain(self, address):
        """pulsar-lite does not always give again what the Python client had buffered when it closed."""
        with self._connect() as client, contextlib.suppress(pulsar.Timeout, pulsar.ConsumerBusy):
            reader, start = address.split(".")[2], pulsar.InitialPosition.Earliest
            consumer = client.subscribe(address, reader, pulsar.ConsumerType.KeyShared, initial_position=start)
            while True:
                message = consumer.receive(500)
                consumer.acknowledge(message)
                yield message.data(), message.properties().get("sidecar-error")


def take(server, address):
    """Waits for a document, and gives it with its `sidecar-error` header."""
    document, cause = wait_for(lambda: server.fetch(address), f"a message in {address}")
    return json.loads(document), cause


def readable(data):
    """With the claims of each seal spelled out."""
    claims = re.findall(rb"eyJ[\w-]+\.([\w-]+)\.", data)
    return b" ".join([data, *(base64.urlsafe_b64decode(each + b"==") for each in claims)]).decode("latin-1")
