"""The manual's commands. `bash` and `python` blocks run, on a tiny backbone; `sh` blocks need data, and must parse."""

import re
import shlex

import click
import pytest

from fobor.cli import main
from fobor.demo import write_samples
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page, language):
    lines = re.split(r"\n|&&", "".join(blocks(page, language)).replace("\\\n", " "))
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == ["fobor"]]


def test_the_tutorial_and_every_python_example_run(tiny_clip, cli, tmp_path, monkeypatch, capsys):
    write_samples(tmp_path)
    monkeypatch.chdir(tmp_path)
    steps = commands(ROOT / "docs" / "tutorial.md", "bash")
    assert len(steps) == 10
    for words in steps:
        ran = cli(*words, *(["--backbone", tiny_clip] if words[0] == "train" else []))
        assert ran.exit_code == 0, (words, ran.stderr)
    for page in PAGES:
        for example in blocks(page, "python"):
            exec(example, {})
            assert re.search("brick|grass|gravel", capsys.readouterr().out), page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_other_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(page, "sh"):
        assert main.commands[name].make_context(name, arguments, click.Context(main)).params
    for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
        assert (page.parent / link).exists(), link
