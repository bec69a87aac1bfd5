"""--publish, to a real Mosquitto and to a webhook, both on the loopback."""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from paho.mqtt import client as mqtt

import fobor
from bench.camera import loopback_camera
from fobor import FoborError
from fobor.serving import publishing
from fobor.serving.receivers import PASSWORD_VARIABLE, receiver_at
from tests.helpers import read_csv
from tests.stored import BUNDLE, PHOTOS, frames

PASSWORD = "hunter/22"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Mosquitto:
    """It keeps its subscriber's messages across a restart. The user `line` may use only the topics under line/."""

    def __init__(self, folder):
        if not (program := shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")):
            pytest.skip("there is no mosquitto on PATH")
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            self.port, self.secure_port = one.getsockname()[1], other.getsockname()[1]
        self.certificate, key = folder / "certificate", folder / "key"
        request = shlex.split("req -x509 -nodes -newkey ed25519 -subj /CN=broker -addext subjectAltName=IP:127.0.0.1")
        subprocess.run(["openssl", *request, "-keyout", key, "-out", self.certificate], check=True, capture_output=True)
        subprocess.run(["mosquitto_passwd", "-b", "-c", folder / "users", "line", PASSWORD], check=True)
        (folder / "topics").write_text("user line\ntopic line/#\n")
        (folder / "conf").write_text(
            f"listener {self.port} 127.0.0.1\nuser {getpass.getuser()}\npassword_file {folder / 'users'}\n"
            f"acl_file {folder / 'topics'}\npersistence true\npersistence_location {folder}/\nmax_queued_messages 0\n"
            f"listener {self.secure_port} 127.0.0.1\ncertfile {self.certificate}\nkeyfile {key}\n"
        )
        self.command, self.messages = [program, "-c", folder / "conf"], []
        self.address = f"mqtt://line@127.0.0.1:{self.port}/line/verdicts"

    def start(self):
        self.process = subprocess.Popen(self.command, stderr=subprocess.PIPE, text=True)
        assert any("running" in line for line in self.process.stderr)

    def stop(self):
        self.process.terminate()
        self.process.communicate()


@pytest.fixture
def broker(tmp_path_factory, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    (broker := Mosquitto(tmp_path_factory.mktemp("mosquitto"))).start()
    client, subscribed = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "controller", False), threading.Event()
    client.on_message = lambda _client, _data, message: broker.messages.append(json.loads(message.payload))
    client.on_subscribe = lambda *_: subscribed.set()
    client.username_pw_set("line", PASSWORD)
    client.connect("127.0.0.1", broker.port)
    client.subscribe("line/verdicts", 1)
    client.loop_start()
    assert subscribed.wait(10)
    yield broker
    client.disconnect()
    client.loop_stop()
    broker.stop()


@contextmanager
def webhook(*statuses):
    """It answers with those statuses in turn, and then with 200. Gives its address, and each request that it took."""
    taken, answers = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), next(answers, 200)
            taken.extend([(self.path, self.headers["Authorization"], json.loads(body))] * (status == 200))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", taken
        server.shutdown()


def test_every_row_arrives_though_the_broker_is_stopped_and_started_in_mid_run(broker, tmp_path, caplog):
    output, stop = tmp_path / "rows.csv", threading.Event()
    with loopback_camera(frames(3), 50) as camera, ThreadPoolExecutor(1) as thread:
        run = thread.submit(fobor.serve_batch, BUNDLE, camera.address, output, publish=broker.address, stop=stop)
        try:
            wait_until(lambda: len(broker.messages) >= 10)
            broker.stop()
            before = len(read_csv(output))
            wait_until(lambda: len(read_csv(output)) >= before + 30 and "Rows wait" in caplog.text)  # scoring goes on
            broker.start()
        finally:
            stop.set()
        run.result()
    written = [(int(row["frame"]), row["label"]) for row in read_csv(output)]
    wait_until(lambda: len({message["id"] for message in broker.messages}) >= len(written))
    assert list({each["id"]: (each["frame"], each["label"]) for each in broker.messages}.values()) == written
    assert "hunter" not in caplog.text + json.dumps(broker.messages)


@pytest.mark.parametrize(("right", "wrong"), [("line@", "line:hunter23@"), ("/line/", "/forbidden/")])
def test_a_wrong_password_or_a_forbidden_topic_is_an_error_and_the_rows_are_kept(
    right, wrong, broker, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(publishing, "PATIENCE_SECONDS", 0.3)
    ran = cli(
        "serve-batch", BUNDLE, *PHOTOS, "-o", tmp_path / "a.csv", "--publish", broker.address.replace(right, wrong)
    )
    assert (ran.exit_code, len(read_csv(tmp_path / "a.csv")), "hunter" in ran.stderr) == (1, 3, False)
    assert f'3 of 3 rows did not reach mqtt://127.0.0.1:{broker.port} (it says "Not authorized")' in ran.stderr


def test_over_tls_a_brokers_own_certificate_is_refused_until_it_is_named(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "PATIENCE_SECONDS", 0.3)
    address = f"mqtts://line@127.0.0.1:{broker.secure_port}/line/verdicts"
    with pytest.raises(FoborError, match="certificate"):
        fobor.serve_batch(BUNDLE, PHOTOS, tmp_path / "a.csv", publish=address)
    monkeypatch.setattr(publishing, "PATIENCE_SECONDS", 20)
    monkeypatch.setenv("SSL_CERT_FILE", str(broker.certificate))
    fobor.serve_batch(BUNDLE, PHOTOS, tmp_path / "b.csv", publish=address)
    wait_until(lambda: len(broker.messages) == 3)


def test_a_broker_that_lacks_mqtt_5_is_spoken_to_in_3_1_1():
    versions = []

    def old_broker():
        for _ in range(2):
            with listener.accept()[0] as client:
                versions.append(client.recv(1024).partition(b"MQTT")[2][0])
                client.sendall(bytes([0x20, 2, 0, versions[-1] != 4]))  # CONNACK, where 1 refuses the version

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=old_broker, daemon=True).start()
        receiver = receiver_at(f"mqtt://127.0.0.1:{listener.getsockname()[1]}/line")
        with pytest.raises(OSError, match="protocol version"):
            receiver.open()
        receiver.open()
        receiver.close()
    assert versions == [5, 4]


def test_a_webhook_gets_each_row_in_order_after_failures_and_is_never_redirected(tmp_path):
    with webhook(503, 302, 200, 500) as (host, taken):
        fobor.serve_batch(BUNDLE, PHOTOS, tmp_path / "a.csv", publish=f"http://line:hunter%2F22@{host}/rows?key=1")
    assert {each[:2] for each in taken} == {("/rows?key=1", "Basic bGluZTpodW50ZXIvMjI=")}
    assert [row["path"] for *_, row in taken] == list(map(str, PHOTOS))
    assert len({row["id"] for *_, row in taken}) == 3


def test_a_row_that_a_webhook_refuses_is_reported_and_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, "token")
    with webhook(422) as (host, taken), pytest.raises(FoborError, match="1 of 3 rows did not reach"):
        fobor.serve_batch(BUNDLE, PHOTOS, tmp_path / "a.csv", publish=f"http://{host}")
    assert [each[:2] for each in taken] == [("/", "Bearer token")] * 2


def test_past_the_bound_the_oldest_rows_are_given_up_aloud(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(publishing, "MOST_WAITING", 2)
    with webhook() as (host, taken), pytest.raises(FoborError, match="1 of 3 rows did not reach"):
        fobor.serve_batch(BUNDLE, PHOTOS, tmp_path / "a.csv", publish=f"http://{host}", batch_size=4)
    assert ([row["path"] for *_, row in taken], "Over 2 rows wait" in caplog.text) == (list(map(str, PHOTOS[1:])), True)


@pytest.mark.parametrize(
    "address",
    [
        "mqtt:/u:secret@HOST/a",
        "mqtt://u:se/secret@HOST/a",
        "mqtt://HOST:secret/a",
        "ftp://u:secret@HOST",
        "mqtt://u:secret@HOST",
        "mqtt://u:secret@HOST/a/#",
        "",
    ],
)
def test_a_faulty_address_is_refused_at_once_and_its_password_is_not_shown(address, tmp_path):
    with webhook() as (host, _), pytest.raises(FoborError, match="--publish needs") as refusal:
        fobor.serve_batch(BUNDLE, PHOTOS, tmp_path / "a.csv", publish=address.replace("HOST", host))
    assert ("secret" in str(refusal.value), (tmp_path / "a.csv").exists()) == (False, False)
