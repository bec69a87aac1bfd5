"""What serve-batch was given, sorted into files and cameras."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

from fobor.bundle.storage import PathLike, as_paths
from fobor.errors import check
from fobor.inputs.photos.walk import Walk, read_path_list
from fobor.inputs.video import sources as video


@dataclass(frozen=True)
class Inputs:
    """`has_frames` says that there can be videos or cameras among them."""

    walk: Walk
    cameras: list[str]
    has_frames: bool

    @classmethod
    def of(
        cls, paths: PathLike | Iterable[PathLike], lists: Iterable[PathLike], every: float | None, watch: bool
    ) -> Inputs:
        """A video in a folder counts only with `every`, since phones put one beside each photo."""
        check(every is None or 0 < every < math.inf, f"every is {every}. Use a number of seconds, such as 1 or 0.2.")
        named, listed = as_paths(paths), [path for listing in lists for path in read_path_list(listing)]
        check(bool(named or listed), "no photos were named. Give a folder or a file, or --list FILE.")
        cameras = list(
            dict.fromkeys(
                filter(
                    video.is_live,
                    named + [path for path in listed if "rtsp" in path[:4].lower() or path.startswith("/dev/")],
                )
            )
        )
        check(
            not (cameras and watch),
            "a camera is read until Ctrl-C, and --watch is for folders. Run one command for each.",
        )
        walk = Walk([path for path in named if path not in cameras], also=video.SUFFIXES if every else ())
        walk.paths += [video.public_name(path) for path in listed if path not in cameras]
        has_frames = bool(cameras) or any(map(cls.is_video, walk.paths))
        if every and not has_frames:
            has_frames = watch or any(map(cls.is_video, walk))
            check(has_frames, "--every is for videos and cameras, and there is none among the inputs. Leave it out.")
        if has_frames:
            video.import_av()
        return cls(walk, cameras, has_frames)

    @staticmethod
    def is_video(path: str) -> bool:
        return video.is_video_name(path) and not os.path.isdir(path)
