"""The manual's commands. `bash` and `python` blocks run, on a tiny backbone; `sh` blocks need data, and must parse."""

import configparser
import json
import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest

import fobor
from fobor.analysis.demo import write_samples
from fobor.cli import main
from fobor.serving.http.connections import DRAIN_SECONDS
from tests.helpers import ROOT
from tests.stored import BUNDLE, PHOTOS, serving

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page, language):
    lines = re.split(r"\n|&&", "".join(blocks(page, language)).replace("\\\n", " "))
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == ["fobor"]]


def test_the_tutorial_and_every_python_example_run(tiny_clip, cli, tmp_path, monkeypatch, capsys):
    cv2 = pytest.importorskip("cv2")
    write_samples(tmp_path)
    monkeypatch.chdir(tmp_path)
    steps = [shlex.split(line) for line in "".join(blocks(ROOT / "docs" / "tutorial.md", "bash")).splitlines()]
    assert {"train", "export", "serve-batch", "eval", "teach", "undo"} <= {words[1] for words in steps}
    for program, *words in steps:
        if program == "fobor":
            ran = cli(*words, *(["--backbone", tiny_clip] if words[0] == "train" else []))
            assert ran.exit_code == 0, (words, ran.stderr)
        else:
            subprocess.run([program, *words], check=True)
    assert "coins" in fobor.info("shop.bundle")["bundle"]["classes"]
    fobor.undo("shop.bundle")  # The tutorial has taught every photo, which would leave none to suggest.

    # A clip of one photo stands in for the camera.
    picture, capture = cv2.imread("photos/known/brick/brick-04.png"), cv2.VideoCapture
    clip = cv2.VideoWriter("camera.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, picture.shape[1::-1])
    for _ in range(3):
        clip.write(picture)
    clip.release()
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: capture("camera.avi"))
    for page in PAGES:
        for example in blocks(page, "python"):
            exec(example, {})
            assert re.search("brick|grass|gravel", capsys.readouterr().out), page


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ({"frame": "whole"}, {"per_class": True, "accept": 0.8}),
        ({"frame": "crop", "region": (0.1, 0, 0.95, 0.8)}, {"tta": True}),
    ],
)
def test_the_bundle_formats_program_gives_fobors_verdicts(training, options, tiny_clip, task, tmp_path):
    (program,) = blocks(ROOT / "docs" / "bundle-format.md", "python")
    model = fobor.train(task / "train", tmp_path / "model", backbone=tiny_clip, method="zero-shot", **training).folder
    bundle = fobor.export_bundle(model, tmp_path / "bundle", precision="fp32", target="cpu", **options).folder
    photos = sorted([*(task / "known").rglob("*0.png"), *(task / "other").rglob("*0.png")])
    with fobor.Detector.load(bundle, device="cpu") as detector:
        for path, result in zip(photos, detector.predict(photos), strict=True):
            found = {}
            exec(
                program.replace("shop.bundle", str(bundle)).replace("photos/known/brick/brick-04.png", str(path)), found
            )
            assert (found["label"], found["is_known"]) == (result.label, result.verdict == "known")
            assert found["score"][0] == pytest.approx(result.score, abs=0.01)


def test_the_systemd_unit_starts_a_server_that_answers_the_curl_calls(tmp_path):
    page, unit = ROOT / "docs" / "http.md", configparser.ConfigParser()
    unit.read_string(*blocks(page, "ini"))
    program, command, _, *options = shlex.split(unit["Service"]["ExecStart"])
    assert (program.endswith("/fobor"), command, unit["Install"]["WantedBy"]) == (True, "serve", "multi-user.target")
    assert int(unit["Service"]["TimeoutStopSec"]) > DRAIN_SECONDS
    if shutil.which("systemd-analyze"):
        (tmp_path / "fobor.service").write_text(blocks(page, "ini")[0].replace(program, sys.executable))
        subprocess.run(["systemd-analyze", "verify", tmp_path / "fobor.service"], check=True)
    calls = [line for line in "".join(blocks(page, "sh")).splitlines() if line.startswith("curl")]
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(PHOTOS[0], tmp_path / name)
    with serving(BUNDLE, *options) as (_, port):
        answers = [
            subprocess.check_output(shlex.split(call.replace(":8000", f":{port}")), cwd=tmp_path) for call in calls
        ]
    assert [[result["label"] for result in json.loads(each)["results"]] for each in answers] == [
        ["class 0"],
        ["class 0"] * 2,
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_other_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(page, "sh"):
        assert main.commands[name].make_context(name, arguments, click.Context(main)).params
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
