"""A decoder that crashes or hangs on demand. It stands alone, so that a worker imports it at once."""

import ctypes
import time


def treacherous(source):
    if source == b"crash":
        ctypes.string_at(0)
    if source == b"hang":
        time.sleep(600)
    return source
