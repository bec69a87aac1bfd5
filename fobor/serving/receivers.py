"""Where --publish sends rows: an MQTT broker or a webhook. Neither is ever named with its password or its path."""

import base64
import http.client
import os
import time
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from fobor.errors import FoborError, check

PASSWORD_VARIABLE = "FOBOR_PUBLISH_PASSWORD"
TIMEOUT_SECONDS = 5.0
PORTS = {"mqtt": 1883, "mqtts": 8883, "http": 80, "https": 443}
# With these a webhook says that the row itself is at fault, so sending it again is no use.
BAD_ROW = (400, 413, 422)


class RefusedRowError(Exception):
    """The receiver works, and will never take this row."""


class Receiver:
    """`open` and `send` raise OSError if it is worth trying again. `send` returns once the row is acknowledged."""

    def __init__(self, url: SplitResult) -> None:
        self.url, self.host, self.port = url, url.hostname or "", url.port or PORTS[url.scheme]
        self.name, self.is_secure = f"{url.scheme}://{url.netloc.rpartition('@')[2]}", url.scheme.endswith("s")
        self.user = unquote(url.username or "")
        self.password = unquote(url.password or "") or os.environ.get(PASSWORD_VARIABLE, "")
        self.connection: Any = None

    def open(self) -> None:
        raise NotImplementedError

    def send(self, message: bytes) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.connection = None


class Broker(Receiver):
    """It publishes with QoS 1. MQTT 5 is tried first, since in 3.1.1 a broker acknowledges a row that it forbids."""

    def __init__(self, url: SplitResult) -> None:
        from paho.mqtt import client

        super().__init__(url)
        self._paho, self._protocol, self._replies = client, client.MQTTv5, list[Any]()
        self.topic = unquote(url.path[1:])
        check(
            bool(self.topic) and not {"+", "#", "\0"} & set(self.topic),
            f"--publish needs a topic with no + or # in it, as in {self.name}/line/verdicts.",
        )

    def open(self) -> None:
        self.connection = client = self._paho.Client(self._paho.CallbackAPIVersion.VERSION2, protocol=self._protocol)
        client.on_connect = client.on_publish = lambda *arguments: self._replies.append(arguments[3])
        client.connect_timeout = TIMEOUT_SECONDS
        if self.user:
            client.username_pw_set(self.user, self.password or None)
        if self.is_secure:
            client.tls_set()
        client.connect(self.host, self.port)
        self._await_reply()

    def send(self, message: bytes) -> None:
        self.connection.publish(self.topic, message, qos=1)
        self._await_reply()

    def _await_reply(self) -> None:
        deadline, fault = time.monotonic() + TIMEOUT_SECONDS, 0
        while not (self._replies or fault or time.monotonic() > deadline):
            fault = self.connection.loop(0.1)
        if not self._replies:
            raise OSError("the connection was lost" if fault else "it does not answer")
        if (reply := self._replies.pop()).is_failure:
            if reply == "Unsupported protocol version":
                self._protocol = self._paho.MQTTv311
            raise OSError(f'it says "{reply}"')

    def close(self) -> None:
        if self.connection:
            self.connection.disconnect()
        super().close()


class Webhook(Receiver):
    """It posts JSON. It follows no redirect, which would lose the row and hand the password on."""

    def open(self) -> None:
        kind = http.client.HTTPSConnection if self.is_secure else http.client.HTTPConnection
        self.connection = kind(self.host, self.port, timeout=TIMEOUT_SECONDS)
        self.connection.connect()

    def send(self, message: bytes) -> None:
        headers, login = {"Content-Type": "application/json"}, f"{self.user}:{self.password}".encode()
        if self.user or self.password:
            headers["Authorization"] = (
                f"Basic {base64.b64encode(login).decode()}" if self.user else f"Bearer {self.password.strip()}"
            )
        try:
            self.connection.request("POST", self.url._replace(scheme="", netloc="").geturl() or "/", message, headers)
            with self.connection.getresponse() as response:
                response.read()
        except (http.client.HTTPException, ValueError) as error:  # their messages can hold the path or a header
            raise OSError(type(error).__name__) from None
        if not 200 <= response.status < 300:
            raise (RefusedRowError if response.status in BAD_ROW else OSError)(f"it answers {response.status}")

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        super().close()


def receiver_at(address: str) -> Receiver:
    """A faulty address is not repeated in the message, since there is no telling which part is the password."""
    with suppress(ValueError):
        url = urlsplit(address, allow_fragments=False)
        is_login_clear = address.count("@") == url.netloc.count("@")
        if url.scheme in PORTS and url.hostname and url.port != 0 and is_login_clear:
            url.hostname.encode("idna")
            return Broker(url) if url.scheme.startswith("mqtt") else Webhook(url)
    raise FoborError(
        "--publish needs an address such as mqtt://USER:PASSWORD@HOST:PORT/TOPIC, or one with mqtts://, http:// or "
        f"https://. Write / ? # and @ in a password as %2F %3F %23 and %40, or put it in {PASSWORD_VARIABLE}."
    )
