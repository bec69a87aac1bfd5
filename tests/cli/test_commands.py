import csv
import io
import subprocess
from pathlib import Path

import pytest

from tests.helpers import FOBOR, read_csv, run_python


@pytest.mark.weights
def test_the_main_job_on_real_weights(cli, tmp_path):
    assert cli("demo", "-o", tmp_path / "demo").exit_code == 0
    rows = [(Path(row["path"]).parent.name, row) for row in read_csv(tmp_path / "demo" / "results.csv")]
    known = [(folder, row) for folder, row in rows if folder != "other"]
    assert [row["verdict"] for folder, row in rows if folder == "other"] == ["unknown"] * 8
    assert all(row["label"] == folder for folder, row in known)
    assert sum(row["verdict"] == "known" for _, row in known) >= 25
    assert len(list((tmp_path / "demo" / "sorted").rglob("*.[pj]*g"))) == 38


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train absent -o out", "absent does not exist"),
        ("train DATA -o out --method lokoop", "Choose from: locoop"),
        ("train DATA -o out --epochs 0", "epochs"),
        ("train DATA -o out --set beta=-1", "beta"),
        ("train DATA -o out --set beta=nan", "beta"),
        ("train DATA -o out --set betta=1", 'no setting "betta"'),
        ("train DATA -o out --region 0.9,0,0.1,1", "region needs"),
        ("train DATA -o out --region left", "four shares"),
        ("train DATA -o out --frame square", "crop or whole"),
        ("train DATA -o out --weights opnai", "Its tags: openai"),
        ("train DATA -o out --class-names absent.txt", "absent.txt: No such file"),
        ("train DATA -o out --method classifier", "timm/NAME"),
        ("train DATA -o DATA", "not a fobor model"),
        ("export MODEL -o out --accept 95", "such as 0.95"),
        ("export MODEL -o out --temperature 0", "temperature"),
        ("export MODEL -o out --react 0.9", "percentile"),
        ("export MODEL -o out --trt --target cpu", "--trt builds for a GPU"),
        ("export MODEL -o out --score best", "Choose from: auto"),
        ("serve-batch MODEL DATA -o out.csv", "is a model, not a bundle"),
        ("serve-batch BUNDLE DATA -o out.xlsx", "must end in .csv"),
        ("serve-batch BUNDLE DATA -o out.csv --batch-size 0", "batch size"),
        ("serve-batch BUNDLE DATA -o out.csv --threads -1", "threads"),
        ("serve-batch BUNDLE DATA -o out.csv --device gpu", "Use auto, cpu, cuda"),
        ("serve-batch BUNDLE DATA -o out.csv --review 5", "such as 0.05"),
        ("serve-batch BUNDLE DATA -o out.csv --dry-run", "--sort-into"),
        ("serve-batch BUNDLE -o out.csv", "no photos were named"),
        ("eval BUNDLE --known DATA --unknown absent", "absent does not exist"),
        ("explain BUNDLE absent.jpg", "no such file"),
        ("demo DATA", "give both"),
    ],
)
def test_a_mistake_gets_its_cause_and_leaves_nothing(command, cause, cli, task, model, bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    places = {"DATA": task / "train", "MODEL": model, "BUNDLE": bundle}
    ran = cli(*(places.get(word, word) for word in command.split()))
    assert ran.exit_code in (1, 2)
    assert cause in ran.stderr
    assert not list(tmp_path.glob("[!.]*"))


def test_rows_can_go_to_standard_output(bundle, task):
    ran = subprocess.run(
        [*FOBOR, "-q", "serve-batch", bundle, task / "other", "-o", "-"], capture_output=True, text=True
    )
    assert (len(list(csv.DictReader(io.StringIO(ran.stdout)))), ran.stderr) == (18, "")


def test_help_imports_nothing_heavy():
    ran = run_python("import sys, fobor.cli; print({'numpy', 'torch', 'PIL', 'onnx'} & set(sys.modules))")
    assert ran.stdout == "set()\n"


def test_a_missing_extra_names_the_line_to_type(task):
    ran = run_python(
        "import sys; sys.modules['torch'] = None; from fobor.cli import main; main()", "train", task, "-o", "out"
    )
    assert ran.stderr == 'Error: torch is not installed. In the fobor folder, run: pip install ".[train]"\n'


def test_completion(cli):
    assert "_FOBOR_COMPLETE=zsh_complete" in cli("completion", "zsh").stdout


def test_a_command_that_has_loaded_pytorchs_compiler_ends_quietly():
    pytest.importorskip("triton")
    assert (
        run_python("import torch._dynamo, triton, fobor.cli; fobor.cli.main(['undo', 'absent'])").stderr.count("\n")
        == 1
    )
