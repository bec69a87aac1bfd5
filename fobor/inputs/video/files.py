"""The frames of a video file.

The decoder says which frames there are, and when. Where only some are wanted, a shortcut foresees that from the packets
and decodes only what it needs. If the decoder ever disagrees with it, the rest is read by decoding every frame.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from fobor.errors import FoborError, check
from fobor.inputs.video.frames import Frame, Gap, cause_in, picture, starts_period
from fobor.inputs.video.sources import import_av
from fobor.inputs.video.timeline import Timeline

# Codecs store a frame no further than this many packets from its place in time.
REORDERING = 32
# Past this many packets with no wanted frame among them, the shortcut stops holding them back.
MOST_HELD = 1000
# Packets may end this many seconds before the length in the header, since writers round it differently.
SHORTFALL = 0.2

# A frame's number, and its seconds from the start.
type Place = tuple[int, float]


class UnforeseenError(Exception):
    """The packets of this file are no sure guide to its frames."""


def read_video(
    path: str, side: float, every: float | None = None, only: Callable[[int], bool] | None = None
) -> Iterator[Frame | Gap]:
    """Each frame, or the first in each period of `every` seconds, of those whose number `only` accepts.

    A bad file raises nothing. It gives a `Gap` for each damaged stretch, and one if it ends early or can't be read.
    """
    av, latest = import_av(), (-1, 0.0)

    def is_wanted(number: int, seconds: float, before: float) -> bool:
        return number > latest[0] and starts_period(seconds, before, every) and (not only or only(number))

    try:
        for way in (Clip.decode_wanted, Clip.decode_all) if every or only else (Clip.decode_all,):
            with suppress(UnforeseenError), _open(path) as container:
                for item in way(Clip(path, container, side, is_wanted)):
                    latest = (item.number, item.seconds) if isinstance(item, Frame) else latest
                    yield item
                return
    except (av.FFmpegError, OSError, FoborError) as error:
        yield Gap(path, latest[1], f"the video can't be read: {cause_in(error)}")


def _open(path: str) -> Any:
    # The whitelist keeps a playlist in disguise from opening addresses. genpts would make up times that a file lacks.
    return import_av().open(Path(path), container_options={"protocol_whitelist": "file", "fflags": "-genpts"})


class Clip:
    """One pass over an open file. `is_wanted` is given a frame's number, its seconds and those of the frame before."""

    def __init__(self, path: str, container: Any, side: float, is_wanted: Callable[[int, float, float], bool]) -> None:
        self.av, self.path, self.container, self.side, self.is_wanted = import_av(), path, container, side, is_wanted
        self.stream = stream = container.streams.best("video")
        check(stream is not None and stream.codec_context is not None, "it has no video track that FFmpeg decodes")
        stream.codec_context.thread_type = "AUTO"
        may_restart = bool(container.format.flags & self.av.format.Flags.ts_discont.value)
        self.timeline = Timeline(float(stream.time_base), float(stream.guessed_rate or 25), may_restart)
        self.early_end = ""  # why the packets stopped too soon, if they did

    def decode_all(self) -> Iterator[Frame | Gap]:
        """A damaged stretch lasts from the decoder's complaint to its next sound keyframe."""
        timeline, damaged_from = self.timeline, None
        for frame in self._frames():
            if frame is None or _is_damaged(frame):
                damaged_from = timeline.end if damaged_from is None else damaged_from
            if frame is None:
                continue
            place = self._place(frame.best_effort_timestamp, frame.duration)
            if damaged_from is not None and frame.key_frame and not _is_damaged(frame):
                yield self._gap(damaged_from, f"is damaged from {damaged_from:.2f} s to {timeline.seconds:.2f} s")
                damaged_from = None
            if place:
                yield self._frame(place, frame)
        check(timeline.number >= 0, "it has no frames")
        yield from self._ending(damaged_from)

    def _frames(self) -> Iterator[Any]:
        """Every frame that the decoder gives, and None wherever data is broken."""
        awaited: set[int] = set()  # the time stamps of packets whose frames have not come out
        before, has_failed = -math.inf, False
        for packet in chain(self._packets(), [None]):
            if packet is not None and packet.pts is not None and not packet.is_discard:
                awaited.add(packet.pts)
            try:
                frames = self.stream.decode(packet)
            except self.av.FFmpegError:
                frames, has_failed = [None], True
            for frame in frames:
                if frame is not None and frame.pts is not None:
                    passed = {stamp for stamp in awaited if before < stamp < frame.pts}
                    awaited, before = awaited - passed - {frame.pts}, frame.pts
                    if passed and has_failed:
                        yield None
                        for stamp in sorted(passed):  # Lost frames keep their places, so that the rest do too.
                            self.timeline.advance(stamp, None)
                yield frame

    def decode_wanted(self) -> Iterator[Frame | Gap]:
        """The shortcut. Packets are held until a frame is wanted, and those before its keyframe are never decoded."""
        codec, due, held, has_jumped = self.stream.codec_context, dict[int, Place](), list[Any](), False

        def decoded(packet: Any) -> Iterator[Frame]:
            nonlocal has_jumped
            # Decoding can start at a keyframe only if that is a whole picture, which with intra refresh it is not.
            is_start = has_jumped and packet is not None and packet.is_keyframe
            codec.skip_frame = "DEFAULT" if packet is None or is_start or packet.pts in due else "NONREF"
            for frame in self.stream.decode(packet):
                _expect(not _is_damaged(frame) and (frame.key_frame or not has_jumped))
                has_jumped = False
                if frame.pts in due:
                    _expect(frame.pts == min(due))
                    yield self._frame(due.pop(frame.pts), frame)

        try:
            for packet, place in self._foreseen():
                held.append(packet)
                if place:
                    due[packet.pts] = place
                elif len(held) < MOST_HELD:
                    continue
                key = max(
                    (at for at, each in enumerate(held) if each.is_keyframe and each.pts <= packet.pts), default=0
                )
                if key:
                    yield from decoded(None)
                    codec.flush_buffers()
                    has_jumped = True
                yield from chain.from_iterable(map(decoded, held[key:]))
                held.clear()
            yield from decoded(None)
        except self.av.FFmpegError as error:
            raise UnforeseenError from error
        _expect(not due)
        yield from self._ending(None)

    def _foreseen(self) -> Iterator[tuple[Any, Place | None]]:
        """Each packet, with its frame's place if that frame is wanted."""
        with _open(self.path) as again:  # A clip can start with packets that give no frame.
            first = next((frame.pts for frame in again.decode(again.streams[self.stream.index])), None)
        _expect(first is not None)
        ahead, unplaced, places = deque[Any](), list[tuple[int, int]](), dict[int, Place | None]()
        latest = -math.inf
        for packet in chain(self._packets(), [None]):
            if packet is not None:
                _expect(packet.pts is not None and packet.pts > latest and not packet.is_corrupt)
                ahead.append(packet)
                if packet.pts >= first and not packet.is_discard:
                    insort(unplaced, (packet.pts, packet.duration or 0))
            while len(ahead) > (0 if packet is None else REORDERING):
                while unplaced and unplaced[0][0] <= ahead[0].pts:
                    _expect(unplaced[0][0] > latest)
                    latest, duration = unplaced.pop(0)
                    places[latest] = self._place(latest, duration)
                yield ahead[0], places.pop(ahead.popleft().pts, None)

    def _packets(self) -> Iterator[Any]:
        """The video's packets. Afterwards `early_end` is set if they stop short of the length that the header gives."""
        stream, container, reached, last = self.stream, self.container, 0.0, None
        # Where the video track has no length of its own, the file's may be that of another track.
        own = max(stream.duration or 0, stream.frames) * self.timeline.tick if stream.frames else 0
        try:
            for packet in container.demux(stream) if own else container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.size and packet.stream_index == stream.index:
                    yield (last := packet)
            length = own or (container.duration or 0) / self.av.time_base
            if container.duration_estimation_method == "stream" and reached < length - SHORTFALL:
                self.early_end = f"though its header says {length:.2f} s"
        except self.av.FFmpegError as error:
            self.early_end = f"where it can't be read further ({cause_in(error)})"
        if last is not None and last.dts is not None:
            self.timeline.last_decoded = last.dts

    def _place(self, stamp: int | None, duration: int) -> Place | None:
        """Put the next frame on the timeline, and give its place if it is wanted."""
        timeline, before = self.timeline, self.timeline.seconds
        timeline.advance(stamp, duration)
        return (
            (timeline.number, timeline.seconds) if self.is_wanted(timeline.number, timeline.seconds, before) else None
        )

    def _frame(self, place: Place, frame: Any) -> Frame:
        return Frame(
            self.path, place[0], round(place[1], 3), picture(frame, self.stream.sample_aspect_ratio, self.side)
        )

    def _gap(self, seconds: float, fault: str) -> Gap:
        return Gap(self.path, round(seconds, 3), f"the video {fault}")

    def _ending(self, damaged_from: float | None) -> Iterator[Gap]:
        end = self.timeline.end
        fault = f"ends at {end:.2f} s, {self.early_end}" if self.early_end else f"ends at {end:.2f} s"
        if damaged_from is not None:
            yield self._gap(damaged_from, f"is damaged from {damaged_from:.2f} s on, and {fault}")
        elif self.early_end:
            yield self._gap(end, fault)


def _is_damaged(frame: Any) -> bool:
    return bool(frame.is_corrupt or frame.decode_error_flags)


def _expect(holds: bool) -> None:
    if not holds:
        raise UnforeseenError
