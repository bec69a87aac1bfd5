"""What TensorRT says. It signals failure by False or None, and tells only its logger why."""

import re
from collections import deque
from functools import cache
from typing import Any

from fobor.errors import FoborError
from fobor.system.machine import OutOfMemoryError
from fobor.system.progress import log

# After these warnings TensorRT goes on, and builds an engine that computes something other than the graph.
CHANGES_ARITHMETIC = re.compile(r"defaulting to int8|range of float was clamped|would overflow in fp16", re.IGNORECASE)
# "Insufficient" alone would also match a driver that is too old.
SHORT_OF_MEMORY = re.compile(
    r"out ?of ?memory|memory is insufficient|insuff?icient (memory|workspace)|could not be allocated", re.IGNORECASE
)


class Messages:
    """Logs each kind of warning once, and keeps what has been said since `clear` to explain a failure."""

    def __init__(self) -> None:
        self._errors: deque[str] = deque(maxlen=3)
        self._logged: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self._errors.clear()
        self._shortage = self._change = ""

    def add(self, message: str, is_error: bool) -> None:
        message = " ".join(message.split())
        if SHORT_OF_MEMORY.search(message):
            self._shortage = message
        if CHANGES_ARITHMETIC.search(message):
            self._change = message
        if is_error:
            self._errors.append(message)
        elif (kind := re.sub(r"0x\w+|\d+", "", message)) not in self._logged:
            self._logged.add(kind)
            log.warning("TensorRT: %s", message)

    def failure(self, what: str) -> FoborError:
        """A shortage of memory is often only a warning, and the error after it names some layer."""
        cause = " ".join(dict.fromkeys(filter(None, (self._shortage, *self._errors))))
        error = (OutOfMemoryError if self._shortage else FoborError)(f"TensorRT could not {what}. {cause}".strip())
        self.clear()
        return error

    def check_arithmetic(self) -> None:
        if change := self._change:
            self.clear()
            raise FoborError(f'TensorRT would change the graph\'s arithmetic: "{change}" Export with --target gpu.')


messages = Messages()


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process, so there is one."""
    severities = trt.ILogger.Severity

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if severity in (severities.INTERNAL_ERROR, severities.ERROR, severities.WARNING):
                messages.add(message, is_error=severity != severities.WARNING)

    return Logger()


def create(trt: Any, kind: str) -> Any:
    """A Builder or a Runtime. Where CUDA does not start there is none, which the bindings raise as a TypeError."""
    messages.clear()
    try:
        return getattr(trt, kind)(logger(trt))
    except TypeError:
        raise FoborError(
            f"{messages.failure('start')} Check that the NVIDIA driver suits this TensorRT's CUDA: CUDA 13 needs "
            "driver 580 or later."
        ) from None
