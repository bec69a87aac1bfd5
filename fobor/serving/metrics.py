"""Counts by verdict and class for Prometheus, which `serve` and `serve-batch --metrics` both give."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fobor.errors import FoborError, require
from fobor.serving.http.listening import check_port
from fobor.serving.scoring import Batch, Sink
from fobor.system.progress import log


def item_counter(registry: Any) -> Callable[[str, str | None], None]:
    """A function that counts a verdict. Only a known thing has a class, since an unknown one's label is a guess."""
    from prometheus_client import Counter

    counter = Counter(
        "fobor_items", "Items, photos or boxes, by verdict and class.", ["verdict", "class"], registry=registry
    )
    return lambda verdict, label: counter.labels(verdict, label if verdict == "known" else "").inc()


@contextmanager
def metrics_sink(port: int) -> Iterator[Sink]:
    """It listens on the loopback alone, and so needs no token."""
    require("server", "prometheus_client")
    import prometheus_client as prometheus

    check_port(port)
    count = item_counter(registry := prometheus.CollectorRegistry())
    prometheus.ProcessCollector(registry=registry)
    try:
        server, _ = prometheus.start_http_server(port, "127.0.0.1", registry)
    except OSError as error:
        raise FoborError(f"can't listen on port {port} ({error.strerror}). Change --metrics.") from None
    log.info("The counts are at http://127.0.0.1:%d/metrics.", server.server_port)

    def sink(batch: Batch) -> None:
        for row in batch.new_rows:
            count(row["verdict"], row["label"])

    with server:
        try:
            yield sink
        finally:
            server.shutdown()
