"""serve-batch --items and --region, and boxes from Python and over HTTP."""

import base64
import json
import logging
import threading
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from PIL import Image

import fobor
from bench.camera import loopback_camera
from fobor import FoborError
from fobor.bundle.bundle import Bundle
from fobor.inputs.photos import boxes
from fobor.inputs.video.files import read_items
from fobor.serving.result_file import read_rows
from fobor.teaching.site_photos import site_photos
from tests.helpers import read_csv
from tests.inputs.video.scenes import Thing, film, write_film
from tests.stored import BUNDLE, frames, serving

PICTURES = [picture.resize((48, 48)) for picture in frames(3)]
THINGS = [Thing(-0.3 - 0.7 * at, 0.3 + 0.2 * at, 2, (0.4, 0.4), each) for at, each in enumerate(PICTURES)]
THIRDS = {name: (at / 3, 0, (at + 1) / 3, 1) for at, name in enumerate(("left", "=middle", "right"))}


@pytest.fixture(scope="module")
def stored():
    with fobor.Detector.load(BUNDLE) as detector:
        yield detector


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_film(tmp_path_factory.mktemp("belt") / "belt.mp4", THINGS, 2.2)


@pytest.fixture
def tray(tmp_path):
    Image.fromarray(np.hstack(PICTURES)).save(tmp_path / "tray.png")
    return tmp_path / "tray.png"


def answers(results):
    return [(result.verdict, result.label, pytest.approx(result.score, abs=1e-4)) for result in results]


def test_an_items_score_is_the_mean_of_its_views_and_idle_frames_are_not_scored(stored, clip, tmp_path, monkeypatch):
    items = list(read_items(str(clip), stored.bundle.manifest.preprocessing.least_side()))
    means = [np.mean([result.score for result in stored.predict(item.views)]) for item in items]
    submitted, submit = [], stored.submit
    monkeypatch.setattr(stored, "submit", lambda photos, bgr: submitted.extend(photos) or submit(photos, bgr))
    summary = fobor.serve_batch(stored, clip, tmp_path / "rows.csv", items=True)
    rows = list(read_rows(tmp_path / "rows.csv"))
    assert [(row["item"], row["seconds"], row["top"]) for row in rows] == [
        (i.number, i.seconds, i.box[1]) for i in items
    ]
    assert ([row["score"] for row in rows], len(rows), len(submitted)) == (pytest.approx(means, abs=1e-4), 3, 9)
    known = [row["label"] for row in rows if row["verdict"] == "known"]
    assert (str(summary).startswith("3 items: "), sorted(summary.classes.elements())) == (True, sorted(known))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_resuming_adds_only_the_missing_items_and_files_the_earlier_crops(stored, clip, tmp_path, suffix):
    output, stop = tmp_path / f"rows{suffix}", threading.Event()
    fobor.serve_batch(stored, clip, output, items=True, stop=stop)
    whole = list(read_rows(output))
    if suffix != ".parquet":
        output.write_bytes(b"".join(output.read_bytes().splitlines(True)[:-1]))
    summary = fobor.serve_batch(stored, clip, output, items=True, resume=True, sort_into=tmp_path / "sorted")
    # Timing decides which views share a batch, and the head's last float32 bit follows the batch's size.
    whole = [row | {"score": pytest.approx(row["score"], abs=1e-6)} for row in whole]
    assert (list(read_rows(output)), summary.verdicts.total()) == (whole, 3)
    crops = sorted((tmp_path / "sorted").rglob("*.jpg"), key=lambda path: path.name)
    assert [path.name.split("-")[2] for path in crops] == ["item1", "item2", "item3"]
    assert all(abs(Image.open(path).width - Image.open(path).height) < 5 for path in crops)
    with pytest.raises(FoborError, match="--items"):
        fobor.serve_batch(stored, clip, output, resume=True)


def test_the_review_and_the_report_show_the_crops(clip, tmp_path, cli):
    ran = cli("serve-batch", BUNDLE, clip, "--items", "-o", tmp_path / "a.csv", "--report", tmp_path / "a.html")
    assert (ran.exit_code, '"jpegs": []' in (tmp_path / "a.html").read_text()) == (0, False)
    shown = site_photos(tmp_path / "a.csv", Bundle.open(BUNDLE).manifest.preprocessing)
    colours = [np.asarray(Image.open(path)).mean((0, 1)) for path in shown]
    assert np.allclose(colours, [np.asarray(picture).mean((0, 1)) for picture in PICTURES], atol=15)


def test_with_regions_only_the_items_in_one_get_a_row(stored, clip, tmp_path):
    lanes = {"far": (0, 0, 1, 0.4), "near": (0, 0.6, 1, 1)}
    fobor.serve_batch(stored, clip, tmp_path / "rows.csv", items=True, regions=lanes)
    assert [(row["item"], row["region"]) for row in read_csv(tmp_path / "rows.csv")] == [("1", "far"), ("3", "near")]


def test_an_empty_belt_is_no_error(stored, tmp_path):
    summary = fobor.serve_batch(stored, write_film(tmp_path / "a.mp4", [], 1), tmp_path / "rows.csv", items=True)
    assert str(summary).startswith("0 items")


def test_a_cameras_items_are_counted_for_prometheus_and_numbered_on_after_a_resume(stored, tmp_path, caplog):
    pictures, output = [Image.fromarray(each) for each in film(THINGS, 2.4)], tmp_path / "rows.csv"
    caplog.set_level(logging.INFO, "fobor")

    def count_three(stop, counts):
        deadline = time.monotonic() + 60
        while sum(counts) < 3 and time.monotonic() < deadline:
            time.sleep(0.05)
            if address := next((each.split()[-1][:-1] for each in caplog.messages if "/metrics" in each), None):
                lines = urlopen(address).read().decode().splitlines()
                counts[:] = [float(line.split()[-1]) for line in lines if line.startswith("fobor_items_total")]
        stop.set()

    with loopback_camera(pictures, 30) as camera:
        for bundle, resume in ((stored, False), (BUNDLE, True)):
            caplog.clear()
            threading.Thread(target=count_three, args=(stop := threading.Event(), counts := [])).start()
            fobor.serve_batch(bundle, camera.address, output, items=True, metrics=0, stop=stop, resume=resume)
            assert sum(counts) >= 3
    rows = read_csv(output)
    assert [int(row["item"]) for row in rows] == list(range(1, len(rows) + 1))
    assert (len(rows) >= 6, all(row["time"] for row in rows), "hunter22" in output.read_text()) == (True, True, False)


def test_a_box_scores_as_its_crop_does_in_shares_or_pixels_and_the_photo_is_decoded_once(stored, tray, monkeypatch):
    expected = answers(stored.predict(PICTURES))
    pixels = np.array([[0, 0, 48, 48], [48, -5, 96, 48], [96, 0, 200, 48]])
    assert answers(stored.predict(tray, boxes=THIRDS.values())) == expected
    assert answers(stored.predict(np.hstack(PICTURES)[..., ::-1], boxes=pixels, bgr=True)) == expected
    decoded, decode = [], boxes.decode
    monkeypatch.setattr(boxes, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    assert (len(stored.predict(Image.open(tray), boxes=pixels)), len(decoded)) == (3, 1)
    assert stored.predict(tray, boxes=[]) == []
    outside, missing = stored.predict([tray, "missing.png"], boxes=[(500, 0, 600, 40)])
    assert (outside.path, outside.error, missing.error) == (
        str(tray),
        "the box holds no pixel of the photo",
        "no such file",
    )


def test_the_boxes_of_a_camera_that_reuses_its_buffer_are_each_frames_own(stored):
    def frames():
        buffer = np.hstack(PICTURES)
        for turn in range(3):
            buffer[:] = np.roll(np.hstack(PICTURES), -48 * turn, 1)
            yield buffer

    assert answers(stored.predict(frames(), boxes=[(0, 0, 48, 48)])) == answers(stored.predict(PICTURES))


@pytest.mark.parametrize("box", [(0, 0, 1), (30, 30, 10, 10), (0, 0, float("nan"), 1), "wide", 5])
def test_a_faulty_box_is_refused(stored, tray, box):
    with pytest.raises(FoborError, match="LEFT,TOP,RIGHT,BOTTOM"):
        stored.predict(tray, boxes=[box])


def test_each_region_gets_a_row_and_a_crop_and_resumes_by_itself(stored, tray, clip, tmp_path):
    output, options = tmp_path / "rows.csv", {"regions": THIRDS, "every": 1}
    fobor.serve_batch(stored, [tray, clip], output, **options)
    whole = list(read_rows(output))
    assert [(row["frame"], row["region"]) for row in whole] == [(n, name) for n in (None, 0, 15, 30) for name in THIRDS]
    assert [(row["verdict"], row["label"], row["score"]) for row in whole[:3]] == answers(stored.predict(PICTURES))
    for kept in (2, 7):
        output.write_bytes(b"".join(output.read_bytes().splitlines(True)[: kept + 1]))
        summary = fobor.serve_batch(
            stored, [tray, clip], output, resume=True, sort_into=tmp_path / f"{kept}", **options
        )
        assert [row | {"score": 0} for row in read_rows(output)] == [row | {"score": 0} for row in whole]
        assert (summary.resumed, summary.verdicts.total()) == (kept, 12)
        assert [path.suffix for path in (tmp_path / f"{kept}").rglob("*-*.*") if path.name[0] != "."] == [".jpg"] * 12


def test_a_regions_row_is_never_learned_as_the_whole_photo(stored, tray, tmp_path):
    from fobor.inputs.datasets.dataset import photos_by_class

    fobor.serve_batch(stored, tray, tmp_path / "rows.csv", regions=THIRDS)
    with pytest.raises(FoborError, match="3 of regions"):
        photos_by_class(tmp_path / "rows.csv", stored.classes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--items"], "--items is for videos"),
        (["--items", "--every", "1"], "Leave out --every"),
        (["--region", "0,0,1,1"], "a name of its own"),
        (["--region", "a=0,0,1,1", "--region", "a=0,0,0.5,1"], "a name of its own"),
        (["--region", "a=0,0,1"], "is no box"),
        (["--region", "a=0,0,1,1", "--ray", "local"], "Leave out --ray"),
    ],
)
def test_options_that_make_no_sense(options, message, tray, cli):
    ran = cli("serve-batch", BUNDLE, tray, "-o", "-", *options)
    assert (ran.exit_code > 0, message in ran.stderr) == (True, True)


def test_boxes_over_http(stored, tray):
    photo, listed = tray.read_bytes(), list(THIRDS.values())
    part = b'--x\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
    form = (
        part % (b"photo", b'; filename="a.png"', photo)
        + part % (b"boxes", b"", json.dumps(listed).encode())
        + b"--x--\r\n"
    )

    def as_json(boxes, count=1):
        return json.dumps({"photos": [base64.b64encode(photo).decode()] * count, "boxes": boxes}).encode()

    with serving(BUNDLE) as (_, port):

        def post(body, query="", kind="application/octet-stream"):
            with urlopen(Request(f"http://127.0.0.1:{port}/predict{query}", body, {"Content-Type": kind})) as answer:
                return [(each["verdict"], each["label"], each["score"]) for each in json.load(answer)["results"]]

        expected = answers(stored.predict(PICTURES))
        assert post(photo, "?box=0,0,48,48&box=48,0,96,48&box=96,0,144,48") == expected
        assert (post(as_json(listed)), post(as_json([]))) == (expected, [])
        assert post(form, kind="multipart/form-data; boundary=x") == expected
        assert post(b"no photo", "?box=0,0,1,1") == [("error", None, None)]
        for body in (
            as_json(7),
            as_json([[1, 1, 0, 0]]),
            as_json([{"x": 1}]),
            as_json(listed, 2),
            as_json(listed * 50),
        ):
            with pytest.raises(HTTPError, match="400") as refusal:
                post(body)
            refusal.value.close()
        assert (
            'fobor_items_total{class="class 0",verdict="known"} 3.0'
            in urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        )
