"""The sink for --publish. Rows go out in order on a thread, so that scoring never waits for a receiver."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fobor.errors import check
from fobor.serving.receivers import RefusedRowError, receiver_at
from fobor.serving.rows import Row
from fobor.serving.scoring import Sink
from fobor.system.files import digest
from fobor.system.progress import log
from fobor.system.wording import counted

# Past this many waiting rows, which take about 40 MB, the oldest are given up.
MOST_WAITING = 100_000
# When a run ends, its last rows are given up once the receiver has taken none for this long.
PATIENCE_SECONDS = 20.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0
# An idle connection is closed before a broker or a firewall would drop it.
IDLE_SECONDS = 30.0
# These columns tell one row from every other.
IDENTITY = ("path", "stamp", "run", "frame", "seconds", "time", "item", "region")


def message_of(row: Row, names: Sequence[str]) -> bytes:
    """The row as JSON, with an `id` that is the same each time that it is sent."""
    fields = {name: row.get(name) for name in names if name != "stamp"}
    return json.dumps({"id": digest(ascii([row.get(name) for name in IDENTITY]))[:20], **fields}).encode()


class Publisher:
    """`sent` counts the rows that the receiver has acknowledged, of the `taken` ones."""

    def __init__(self, address: str) -> None:
        self.receiver, self.sent, self.taken = receiver_at(address), 0, 0
        self._waiting, self._changed = deque[bytes](maxlen=MOST_WAITING), threading.Condition()
        self._cause, self._has_overflowed, self._give_up_at = "", False, float("inf")

    @contextmanager
    def sending(self, names: Sequence[str]) -> Iterator[Sink]:
        """A sink that sends those columns of each row. Leaving the block waits for the last rows."""
        (thread := threading.Thread(target=self._work, name="fobor-publish", daemon=True)).start()
        try:
            yield lambda batch: self._take([message_of(row, names) for row in batch.new_rows])
        finally:
            with self._changed:
                self._give_up_at = time.monotonic() + PATIENCE_SECONDS
                self._changed.notify()
            thread.join()

    def _take(self, messages: list[bytes]) -> None:
        with self._changed:
            self._has_overflowed &= bool(self._waiting)
            if len(self._waiting) + len(messages) > MOST_WAITING and not self._has_overflowed:
                log.warning("Over %d rows wait for %s, so the oldest are given up.", MOST_WAITING, self.receiver.name)
                self._has_overflowed = True
            self._waiting.extend(messages)
            self.taken += len(messages)
            self._changed.notify()

    def check_all_sent(self, output: object) -> None:
        cause = f" ({self._cause})" if self._cause else ""
        check(
            self.sent == self.taken,
            f"{self.taken - self.sent} of {counted(self.taken, 'row')} did not reach {self.receiver.name}{cause}. "
            f"All of them are in {output}.",
        )

    def _work(self) -> None:
        self._try(None)  # so that a wrong address or password is reported before the first row
        while message := self._next():
            pause = 0.0
            while not self._try(message) and time.monotonic() < self._give_up_at:
                time.sleep(pause := min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE))
        self.receiver.close()

    def _next(self) -> bytes | None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._waiting or self._is_ending, IDLE_SECONDS):
                self.receiver.close()
            return self._waiting.popleft() if self._waiting and time.monotonic() < self._give_up_at else None

    @property
    def _is_ending(self) -> bool:
        return self._give_up_at < float("inf")

    def _try(self, message: bytes | None) -> bool:
        """Whether the message needs no more tries."""
        receiver, was_open = self.receiver, bool(self.receiver.connection)
        try:
            if not was_open:
                receiver.open()
            if message:
                receiver.send(message)
                self.sent += 1
                if self._cause:
                    log.warning("%s takes rows again.", receiver.name)
                self._cause = ""
        except RefusedRowError as error:
            log.warning("%s has refused the row %s: %s.", receiver.name, json.loads(message or "")["id"], error)
        except OSError as error:
            receiver.close()
            # A server may close a connection that it finds idle, which is no fault.
            if not was_open and self._cause != (cause := error.strerror or str(error)):
                log.warning("Rows wait for %s, which takes none now: %s.", receiver.name, cause)
                self._cause = cause
            return False
        if self._is_ending:
            self._give_up_at = time.monotonic() + PATIENCE_SECONDS
        return True
