"""A shortcut for when only some frames are wanted, which decodes only those and the ones that they depend on.

It foresees the frames from the packets, and gives up as soon as the decoder disagrees with it.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from fobor.inputs.video.clip import Clip, Position, is_damaged, open_file
from fobor.inputs.video.frames import Frame, Gap

# Codecs store a frame no further than this many packets from its place in time.
REORDERING = 32
# Past this many packets with no wanted frame among them, they are no longer held back.
MOST_HELD = 1000


class UnforeseenError(Exception):
    """The packets of this file are no sure guide to its frames."""


def decode_wanted(clip: Clip) -> Iterator[Frame | Gap]:
    """Packets are held until a frame is wanted, and those before its keyframe are never decoded."""
    codec, due, held, has_jumped = clip.stream.codec_context, dict[int, Position](), list[Any](), False

    def decoded(packet: Any) -> Iterator[Frame]:
        nonlocal has_jumped
        # Decoding can start at a keyframe only if that is a whole picture, which with intra refresh it is not.
        is_start = has_jumped and packet is not None and packet.is_keyframe
        codec.skip_frame = "DEFAULT" if packet is None or is_start or packet.pts in due else "NONREF"
        for frame in clip.stream.decode(packet):
            _expect(not is_damaged(frame) and (frame.key_frame or not has_jumped))
            has_jumped = False
            if frame.pts in due:
                _expect(frame.pts == min(due))
                yield clip.frame(due.pop(frame.pts), frame)

    try:
        for packet, place in _foreseen(clip):
            held.append(packet)
            if place:
                due[packet.pts] = place
            elif len(held) < MOST_HELD:
                continue
            keys = [at for at, each in enumerate(held) if each.is_keyframe and each.pts <= packet.pts]
            if start := max(keys, default=0):
                yield from decoded(None)
                codec.flush_buffers()
                has_jumped = True
            yield from chain.from_iterable(map(decoded, held[start:]))
            held.clear()
        yield from decoded(None)
    except clip.av.FFmpegError as error:
        raise UnforeseenError from error
    _expect(not due)
    yield from clip.ending(None)


def _foreseen(clip: Clip) -> Iterator[tuple[Any, Position | None]]:
    """Each packet, with its frame's place if that frame is wanted."""
    # The opening frames show where the clip starts, and whether each of its packets is one frame.
    with open_file(clip.path) as again:
        opening = [frame.pts for frame in islice(again.decode(again.streams[clip.stream.index]), REORDERING)]
    _expect(bool(opening) and None not in opening)
    ahead, unplaced, places = deque[Any](), list[tuple[int, int]](), dict[int, Position | None]()
    latest, shown = -math.inf, iter(opening)
    for packet in chain(clip.packets(), [None]):
        if packet is not None:
            _expect(packet.pts is not None and packet.pts > latest and not packet.is_corrupt)
            ahead.append(packet)
            if packet.pts >= opening[0] and not packet.is_discard:
                insort(unplaced, (packet.pts, packet.duration or 0))
        while len(ahead) > (0 if packet is None else REORDERING):
            while unplaced and unplaced[0][0] <= ahead[0].pts:
                stamp, duration = unplaced.pop(0)
                _expect(stamp > latest and stamp == next(shown, stamp))
                latest, places[stamp] = stamp, clip.place(stamp, duration)
            yield ahead[0], places.pop(ahead.popleft().pts, None)


def _expect(holds: bool) -> None:
    if not holds:
        raise UnforeseenError
