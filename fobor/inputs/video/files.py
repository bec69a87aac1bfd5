"""The frames of a video file. Where only some are wanted, only those and what they depend on are decoded."""

import math
import os
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from fobor.errors import check
from fobor.inputs.video.frames import Frame, import_av, picture

# Codecs store a frame no further than this from its place in time.
REORDERING = 32
# Past this many packets with no wanted frame or keyframe among them, they are decoded and not held.
MOST_HELD = 1000

# From a frame's number and time, and the time of the frame before it, to whether it is wanted.
Wanted = Callable[[int, float, float], bool]


def starts_period(seconds: float, before: float, every: float | None) -> bool:
    """Whether a frame is the first in its period. Times are allowed the millisecond that containers round them by."""
    return not every or before < 0 or math.floor((seconds + 1e-3) / every) > math.floor((before + 1e-3) / every)


def read_frames(path: str, side: float, wanted: Wanted) -> Iterator[Frame]:
    # The protocol keeps a name with a colon a file's, and a playlist in disguise from opening addresses.
    with import_av().open(f"file:{os.path.abspath(path)}", options={"protocol_whitelist": "file"}) as container:
        check(bool(container.streams.video), "it has no video track")
        stream = container.streams.best("video")
        stream.codec_context.thread_type = "AUTO"
        packets = (packet for packet in container.demux(stream) if packet.size)
        first = list(islice(packets, REORDERING))
        # AVI numbers its packets in the order that they are stored, and raw streams give them no time at all.
        is_timed = container.format.name != "avi" and all(packet.pts is not None for packet in first)
        for number, seconds, frame in (_sparing if is_timed else _all)(stream, chain(first, packets), wanted):
            yield Frame(path, number, round(seconds, 3), picture(frame, stream.sample_aspect_ratio, side))


def _all(stream: Any, packets: Iterable[Any], wanted: Wanted) -> Iterator[tuple[int, float, Any]]:
    rate = float(stream.guessed_rate or stream.average_rate or 25)
    for number, frame in enumerate(chain.from_iterable(map(stream.decode, chain(packets, [None])))):
        if wanted(number, number / rate, (number - 1) / rate):
            yield number, number / rate, frame


def _sparing(stream: Any, packets: Iterable[Any], wanted: Wanted) -> Iterator[tuple[int, float, Any]]:
    """Packets are held until a frame is wanted. Then those before its keyframe are dropped, and the rest decoded."""
    codec, due = stream.codec_context, dict[int, tuple[int, float]]()
    held: list[Any] = []

    def decoded(packet: Any) -> Iterator[tuple[int, float, Any]]:
        if packet is not None:
            codec.skip_frame = "DEFAULT" if packet.pts in due else "NONREF"
        return ((*due.pop(frame.pts), frame) for frame in stream.decode(packet) if frame.pts in due)

    for packet, place in _placed(packets, float(stream.time_base)):
        held.append(packet)
        if place and wanted(*place):
            due[packet.pts] = place[:2]
        elif len(held) < MOST_HELD:
            continue
        keys = [at for at, each in enumerate(held) if each.is_keyframe and (each.pts or 0) <= (packet.pts or 0)]
        if keys and keys[-1]:
            yield from decoded(None)
            codec.flush_buffers()
            del held[: keys[-1]]
        for each in held:
            yield from decoded(each)
        held.clear()
    yield from decoded(None)


def _placed(packets: Iterable[Any], tick: float) -> Iterator[tuple[Any, tuple[int, float, float] | None]]:
    """Each packet, with its frame's number and time and the time before. One that is not shown has None."""
    times: list[int] = []
    ahead: deque[Any] = deque()

    def is_shown(packet: Any) -> bool:
        return packet.pts is not None and not packet.is_discard

    def placed(packet: Any) -> tuple[Any, tuple[int, float, float] | None]:
        if not is_shown(packet):
            return packet, None
        number = bisect_left(times, packet.pts)
        return packet, (number, (packet.pts - times[0]) * tick, (times[number - 1] - times[0]) * tick if number else -1)

    for packet in packets:
        ahead.append(packet)
        if is_shown(packet):
            insort(times, packet.pts)
        if len(ahead) > REORDERING:
            yield placed(ahead.popleft())
    yield from map(placed, ahead)
