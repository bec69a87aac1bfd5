"""One pass over a video file, in which the decoder says which frames there are, and when."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from fobor.errors import check
from fobor.inputs.video.frames import Frame, Gap, cause_in
from fobor.inputs.video.sources import import_av
from fobor.inputs.video.timeline import Timeline

# Packets may end this many seconds before the length in the header, since writers round it differently.
SHORTFALL = 0.2

# A frame's number, and its seconds from the start.
type Position = tuple[int, float]


def open_file(path: str) -> Any:
    # The whitelist keeps a playlist in disguise from opening addresses. genpts would make up times that a file lacks.
    return import_av().open(Path(path), container_options={"protocol_whitelist": "file", "fflags": "-genpts"})


class Clip:
    """An open video file. `is_wanted` is given a frame's number, its seconds and those of the frame before."""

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
            if frame is None or is_damaged(frame):
                damaged_from = timeline.end if damaged_from is None else damaged_from
            if frame is None:
                continue
            place = self.place(frame.best_effort_timestamp, frame.duration)
            if damaged_from is not None and frame.key_frame and not is_damaged(frame):
                yield self._gap(damaged_from, f"is damaged from {damaged_from:.2f} s to {timeline.seconds:.2f} s")
                damaged_from = None
            if place:
                yield self.frame(place, frame)
        check(timeline.number >= 0, "it has no frames")
        yield from self.ending(damaged_from)

    def _frames(self) -> Iterator[Any]:
        """Every frame that the decoder gives, and None wherever data is broken."""
        awaited: set[int] = set()  # the time stamps of packets whose frames have not come out
        before, has_failed = -math.inf, False
        for packet in chain(self.packets(), [None]):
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

    def packets(self) -> Iterator[Any]:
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

    def place(self, stamp: int | None, duration: int) -> Position | None:
        """Put the next frame on the timeline, and give its place if it is wanted."""
        timeline, before = self.timeline, self.timeline.seconds
        timeline.advance(stamp, duration)
        place = (timeline.number, timeline.seconds)
        return place if self.is_wanted(*place, before) else None

    def frame(self, place: Position, decoded: Any) -> Frame:
        return Frame.of(self.path, *place, None, decoded, self.stream.sample_aspect_ratio, self.side)

    def _gap(self, seconds: float, fault: str) -> Gap:
        return Gap(self.path, round(seconds, 3), f"the video {fault}")

    def ending(self, damaged_from: float | None) -> Iterator[Gap]:
        end = self.timeline.end
        fault = f"ends at {end:.2f} s, {self.early_end}" if self.early_end else f"ends at {end:.2f} s"
        if damaged_from is not None:
            yield self._gap(damaged_from, f"is damaged from {damaged_from:.2f} s on, and {fault}")
        elif self.early_end:
            yield self._gap(end, fault)


def is_damaged(frame: Any) -> bool:
    return bool(frame.is_corrupt or frame.decode_error_flags)
