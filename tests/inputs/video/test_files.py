"""Which frames a video file has, and when."""

import json
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest

from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Frame, Gap
from tests.inputs.video.clips import av, run, write_clip

WITH_B_FRAMES = (
    "mp4 libx264, mkv libx264, ts libx264, flv libx264, avi libx264, mpg libx264, mov libx265, ts libx265, "
    "avi mpeg4, 3gp mpeg4, mpg mpeg2video, m2ts mpeg2video"
)
WITHOUT = "webm libvpx, webm libvpx-vp9, mp4 libsvtav1, avi mjpeg, mov prores, mkv ffv1, wmv wmv2, flv flv"
KINDS = [(pair, b) for pair in WITH_B_FRAMES.split(", ") for b in "02"] + [(pair, "0") for pair in WITHOUT.split(", ")]
TIMINGS = {
    "steady": list(range(45)),
    "with a gap": [*range(20), *range(50, 75)],
    "variable": [0, *accumulate([1, 1, 3, 2] * 11)],
}
FAST_START = {"movflags": "faststart"}


def read(path, every=None, only=None):
    items = list(read_video(str(path), 96, every, only))
    return [item for item in items if isinstance(item, Frame)], [item for item in items if isinstance(item, Gap)]


def places(frames):
    return [(frame.number, frame.seconds) for frame in frames]


def steady(count, rate=25):
    return [(number, number / rate) for number in range(count)]


def break_packet(clip, number):
    """Spoil the packet, and give its frame's time."""
    with av.open(clip) as container, clip.open("r+b") as file:
        packet = list(container.demux())[number]
        file.seek(packet.pos)
        file.write(b"\xff" * 8)
        return packet.pts * packet.time_base


def check_sampling(path, whole, every):
    """With `every`, the frames are the first of each period, with the very numbers, times and pixels of a full read."""
    firsts = {int((frame.seconds + 1e-3) / every): frame for frame in reversed(whole)}
    expected, some = [*firsts.values()][::-1], read(path, every)[0]
    assert places(some) == places(expected)
    assert all(np.array_equal(one.pixels, other.pixels) for one, other in zip(some, expected, strict=True))


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize(("pair", "b_frames"), KINDS)
def test_frames_and_times_agree_with_ffprobe(tmp_path, pair, b_frames, timing):
    suffix, codec = pair.split()
    clip = write_clip(tmp_path / f"a.{suffix}", codec=codec, rate=25, ticks=TIMINGS[timing], bf=b_frames, g="12")
    probed = json.loads(run("ffprobe", "-of", "json", "-show_entries", "frame=best_effort_timestamp_time", clip))
    times = np.array([float(frame.get("best_effort_timestamp_time", "nan")) for frame in probed["frames"]])
    frames, gaps = read(clip)
    assert ([frame.number for frame in frames], len(times), gaps) == ([*range(45)], 45, [])
    # ffprobe has no time for a few frames of some formats. Ours must lie between their neighbours'.
    seconds, has_time = np.array([frame.seconds for frame in frames]), ~np.isnan(times)
    np.testing.assert_allclose(seconds[has_time], times[has_time] - times[0], atol=1e-3)
    assert (np.diff(seconds) > 0)[~has_time[1:]].all()
    assert (np.diff(seconds) >= 0).all()
    check_sampling(clip, frames, 0.7)


@pytest.mark.parametrize("every", [0.5, 1, 3.3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("intra-refresh.mp4", {"x264-params": "intra-refresh=1:keyint=25:scenecut=0:bframes=0"}),
        ("open-groups.mkv", {"x264-params": "open-gop=1:scenecut=0"}),
        ("open-groups.mp4", {"codec": "libx265"}),
        ("packets-with-no-time.mpg", {"bf": "0", "grainy": 50}),
        ("raw.h264", {}),
        ("raw.mjpeg", {"codec": "mjpeg", "bf": "0"}),
        ("raw.m2v", {"codec": "mpeg2video"}),
    ],
)
def test_no_frame_is_lost_whatever_the_packets_say(tmp_path, name, options, every):
    frames, gaps = read(clip := write_clip(tmp_path / name, 110, rate=25, **options))
    assert (places(frames), gaps) == (steady(110), [])
    check_sampling(clip, frames, every)


def test_packets_that_are_never_shown_are_no_frames(tmp_path):
    source = ["-y", "-f", "lavfi", "-i", "testsrc=d=4:s=64x48", "-pix_fmt", "yuv420p", "-passlogfile", tmp_path / "log"]
    for turn in (1, 2):
        run("ffmpeg", *source, "-c:v", "libvpx", "-auto-alt-ref", 1, "-pass", turn, clip := tmp_path / "a.webm")
    with av.open(clip) as container:
        assert sum(packet.size > 0 for packet in container.demux()) > 100
    frames, gaps = read(clip)
    assert (places(frames), gaps) == (steady(100), [])
    check_sampling(clip, frames, 1)


def test_with_a_keyframe_each_period_little_else_is_decoded(tmp_path):
    """The damage between two keyframes would be reported if the decoder met it."""
    clip = write_clip(tmp_path / "a.mp4", rate=25, sc_threshold="0")
    break_packet(clip, 60)
    assert ([len(part) for part in read(clip)], [len(part) for part in read(clip, 1)]) == ([89, 1], [4, 0])


def test_a_rate_that_is_no_whole_number(tmp_path):
    frames, _ = read(clip := write_clip(tmp_path / "a.mkv", rate=Fraction(30000, 1001)))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(90) * 1001 / 30000, abs=1e-3)
    check_sampling(clip, frames, 0.5)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.ts", "mpeg2video"), ("a.mpg", "mpeg2video")])
def test_time_goes_on_where_the_clock_restarts(tmp_path, name, codec):
    clip = write_clip(tmp_path / name, 50, codec, rate=25)
    clip.write_bytes(3 * clip.read_bytes())
    frames, gaps = read(clip)
    assert (places(frames), gaps) == (steady(150), [])
    check_sampling(clip, frames, 1)


def test_a_clip_trimmed_between_keyframes_starts_where_a_player_starts_it(tmp_path):
    whole, _ = read(clip := write_clip(tmp_path / "a.mp4", rate=25))
    run("ffmpeg", "-ss", 0.4, "-i", clip, "-c", "copy", trimmed := tmp_path / "trimmed.mp4")
    frames, gaps = read(trimmed)
    assert (places(frames), gaps) == (steady(80), [])
    np.testing.assert_array_equal(frames[0].pixels, whole[10].pixels)
    check_sampling(trimmed, frames, 0.7)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "ts", "wmv"])
def test_sound_that_outlasts_the_picture_is_no_early_end(tmp_path, suffix):
    sources = ["-f", "lavfi", "-i", "testsrc=d=1:s=64x48", "-f", "lavfi", "-i", "sine=d=3"]
    run("ffmpeg", *sources, clip := tmp_path / f"a.{suffix}")
    frames, gaps = read(clip)
    assert (len(frames), gaps) == (25, [])


@pytest.mark.parametrize("broken", [0, 30, 31, 50, 88])
def test_a_bad_packet_is_reported_and_the_rest_is_read(tmp_path, broken):
    whole, _ = read(clip := write_clip(tmp_path / "a.mp4", rate=25, sc_threshold="0"))
    lost = round(25 * break_packet(clip, broken))
    frames, (gap,) = read(clip)
    assert "is damaged from" in gap.message
    assert gap.seconds == pytest.approx(lost / 25, abs=0.13)  # A frame's packet can be three frames from its place.
    sound = [frame for frame in whole if frame.number // 25 != lost // 25]
    found = [frame for frame in frames if frame.number // 25 != lost // 25]
    assert places(found) == places(sound)
    assert all(np.array_equal(one.pixels, other.pixels) for one, other in zip(found, sound, strict=True))
    assert set(places(read(clip, 1)[0])) <= set(places(frames))


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mkv", {}), ("a.mp4", {"muxer": FAST_START}), ("a.avi", {"codec": "mjpeg", "bf": "0"}), ("a.flv", {})],
)
@pytest.mark.parametrize("every", [None, 1])
def test_a_file_that_is_cut_short_says_where_it_ends(tmp_path, name, options, every):
    clip = write_clip(tmp_path / name, 100, rate=25, grainy=100, **options)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 6 // 10])
    frames, (gap,) = read(clip, every)
    assert (frames[-1].seconds >= 2, 2 < gap.seconds < 2.6, "ends at 2." in gap.message) == (True, True, True)


@pytest.mark.parametrize(("name", "muxer"), [("a.mkv", None), ("a.ts", None), ("a.mp4", {"movflags": "frag_keyframe"})])
def test_frames_keep_their_numbers_as_a_file_grows(tmp_path, name, muxer):
    data = (clip := write_clip(tmp_path / name, rate=25, muxer=muxer)).read_bytes()
    found = {}
    for size in np.linspace(0, len(data), 23, dtype=int):
        clip.write_bytes(data[:size])
        found |= places(read(clip, only=(set(range(1000)) - set(found)).__contains__)[0])
    assert sorted(found.items()) == steady(90)


def test_files_with_no_frames_give_one_gap(tmp_path):
    run("ffmpeg", "-f", "lavfi", "-i", "sine=d=1", tmp_path / "sound.mp4")
    (tmp_path / "empty.mkv").touch()
    (tmp_path / "text.ts").write_text("export const answer = 42;\n")
    for name in ("sound.mp4", "empty.mkv", "text.ts", "missing.avi"):
        frames, (gap,) = read(tmp_path / name, 1)
        assert (frames, gap.message.startswith("the video can't be read: ")) == ([], True)
