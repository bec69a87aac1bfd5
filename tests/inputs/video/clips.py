"""Small video files for tests."""

import shutil
import subprocess
from fractions import Fraction

import numpy as np
import pytest

from tests.stored import frames

av = pytest.importorskip("av")
SCENES = [picture.resize((128, 96)) for picture in frames(3)]
OPTIONS = {
    "libx264": {"crf": "12", "preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx": {"cpu-used": "8"},
    "libvpx-vp9": {"cpu-used": "8"},
    "libsvtav1": {"preset": "12"},
}
PIXEL_FORMATS = {"mjpeg": "yuvj420p", "prores": "yuv422p10le"}


def write_clip(path, count=90, codec="libx264", rate=10, ticks=None, muxer=None, grainy=0, **options):
    """Each scene lasts ten frames, in which it slides along.

    `ticks` are the frames' times in units of 1 / `rate`. The first `grainy` frames are noisy, and so large.
    """
    with av.open(path, "w", container_options=muxer) as container:
        options = {"g": "25", "bf": "2", **OPTIONS.get(codec, {}), **options}
        shape = {"width": 128, "height": 96, "pix_fmt": PIXEL_FORMATS.get(codec, "yuv420p")}
        stream = container.add_stream(codec, Fraction(rate), options, **shape)
        for number, tick in enumerate(ticks or range(count)):
            pixels = np.roll(SCENES[number // 10 % 3], number % 10, 1)
            if number < grainy:
                pixels = pixels ^ np.random.default_rng(number).integers(64, size=pixels.shape, dtype=np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def run(program, *arguments):
    """What ffmpeg or ffprobe prints."""
    if not shutil.which(program):
        pytest.skip(f"there is no {program} on PATH")
    return subprocess.run([program, "-v", "error", *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout
