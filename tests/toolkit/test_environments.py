"""Training and export where the process has an awkward environment, as in containers and on company networks."""

import os
import shutil
import socket
import subprocess

import pytest

from fobor.toolkit.model import Model
from tests.helpers import run_python, write_classes

COMMANDS = """
import fobor, locale, sys
model = fobor.train(sys.argv[1], sys.argv[2], backbone="hf-hub:timm/ViT-B-16-SigLIP2", epochs=1, device="cpu")
bundle = fobor.export_bundle(model.folder, sys.argv[3], score="mcm", precision="fp32", target="cpu")
print(locale.getencoding(), ascii(bundle.manifest.classes))
"""


def test_with_a_latin_1_locale_no_home_and_a_socks_proxy_that_is_down(tiny_siglip, tmp_path):
    localedef = ["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "latin-1"]
    if not shutil.which("localedef") or subprocess.run(localedef, capture_output=True).returncode:
        pytest.skip("this system can't build a Latin-1 locale")
    repository = tmp_path / "hub" / "models--timm--ViT-B-16-SigLIP2"
    shutil.copytree(tiny_siglip[0].removeprefix("local-dir:"), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    data = write_classes(tmp_path / "data", ["café", "漢字"], range(3))

    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # it never listens, so connections are refused
        environment = {
            "PYTHONPATH": os.environ["PYTHONPATH"],
            "HOME": os.devnull,
            "LOCPATH": str(tmp_path),
            "LC_ALL": "latin-1",
            "HF_HOME": str(tmp_path),
            "ALL_PROXY": f"socks5://127.0.0.1:{proxy.getsockname()[1]}",
        }
        ran = run_python(COMMANDS, data, tmp_path / "model", tmp_path / "bundle", env=environment, errors="replace")
    assert ran.stdout == f"ISO-8859-1 {('café', '漢字')!a}\n", ran.stderr
    assert {shot.name.partition("/")[0] for shot in Model.open(tmp_path / "model").manifest.shots} == {"café", "漢字"}
