"""A decoder that crashes or hangs on demand. It stands alone, so that a worker imports it at once."""

import ctypes
import time

from fobor.inputs.photos.decode import decode
from fobor.inputs.photos.memory import allowance


def treacherous(source):
    if source == b"crash":
        ctypes.string_at(0)
    if source == b"hang":
        time.sleep(600)
    return source


def greedy(_):
    return len(bytearray(400 * 10**6))


def load_with_allowance(source):
    decode(source, 32)
    return allowance.get()
