"""A frame is the picture that a player shows."""

import struct

import numpy as np
import pytest
from PIL import Image

from fobor.inputs.video.files import read_video
from tests.inputs.video.clips import SCENES, run, write_clip


def first_frame(clip):
    return next(read_video(str(clip), 96)).pixels


def difference(pixels, picture):
    return np.abs(pixels - np.asarray(picture, int)).mean()


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((-1, 0, 0, 1), Image.Transpose.FLIP_LEFT_RIGHT),
        ((1, 0, 0, -1), Image.Transpose.FLIP_TOP_BOTTOM),
        ((-1, 0, 0, -1), Image.Transpose.ROTATE_180),
        ((0, -1, 1, 0), Image.Transpose.ROTATE_90),
        ((0, 1, -1, 0), Image.Transpose.ROTATE_270),
        ((0, 1, 1, 0), Image.Transpose.TRANSPOSE),
        ((0, -1, -1, 0), Image.Transpose.TRANSVERSE),
    ],
)
def test_it_is_turned_and_mirrored(tmp_path, matrix, turn):
    data, plain = bytearray((clip := write_clip(tmp_path / "a.mp4", 1)).read_bytes()), first_frame(clip)
    struct.pack_into(">ii4xii", data, data.index(b"tkhd") + 44, *(value << 16 for value in matrix))
    clip.write_bytes(data)
    np.testing.assert_array_equal(first_frame(clip), Image.fromarray(plain).transpose(turn))
    run("ffmpeg", "-i", clip, tmp_path / "shown.png")
    assert difference(first_frame(clip), Image.open(tmp_path / "shown.png")) < 1.5


@pytest.mark.parametrize("suffix", ["mp4", "flv", "mpg"])
@pytest.mark.parametrize(("matrix", "levels"), [("bt709", "tv"), ("bt709", "pc"), ("smpte170m", "tv")])
def test_it_has_its_own_colours(tmp_path, suffix, matrix, levels):
    Image.new("RGB", (64, 48), colour := (40, 200, 90)).save(tmp_path / "a.png")
    coding = ["-vf", f"scale=out_color_matrix={matrix}:out_range={levels}", "-pix_fmt", "yuv420p", "-c:v", "libx264"]
    tags = ["-colorspace", matrix, "-color_range", levels]
    run("ffmpeg", "-loop", 1, "-i", tmp_path / "a.png", "-t", 0.4, *coding, *tags, clip := tmp_path / f"a.{suffix}")
    assert difference(first_frame(clip), colour) < 2


@pytest.mark.parametrize("curve", ["arib-std-b67", "smpte2084"], ids=["HLG", "PQ"])
def test_hdr_looks_like_the_ordinary_picture_that_it_was_made_from(tmp_path, curve):
    if b"zscale" not in run("ffmpeg", "-filters"):
        pytest.skip("this ffmpeg has no zscale filter")
    SCENES[0].save(tmp_path / "a.png")
    hdr = f"zscale=pin=bt709:tin=bt709:p=bt2020:t={curve}:m=bt2020nc:r=tv:npl=203,format=yuv444p10le"
    tags = ["-color_primaries", "bt2020", "-color_trc", curve, "-colorspace", "bt2020nc"]
    run("ffmpeg", "-i", tmp_path / "a.png", "-vf", hdr, *tags, "-qp", 0, clip := tmp_path / "a.mp4")
    run("ffmpeg", "-i", clip, "-pix_fmt", "rgb24", tmp_path / "washed-out.png")
    ours, untreated = first_frame(clip), np.asarray(Image.open(tmp_path / "washed-out.png"))
    assert difference(ours, SCENES[0]) < min(5, difference(untreated, SCENES[0]) / 3)


def test_wide_pixels_are_made_square(tmp_path):
    run("ffmpeg", "-i", write_clip(tmp_path / "a.mp4", 1), "-vf", "setsar=3/2", tmp_path / "wide.mp4")
    assert first_frame(tmp_path / "wide.mp4").shape == (96, 192, 3)
