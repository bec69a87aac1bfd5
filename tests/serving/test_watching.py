import signal
import subprocess
import time

from fobor.serving.result_file import read_rows
from tests.helpers import FOBOR, photo, write_photos
from tests.platforms import needs_signals


@needs_signals
def test_a_drop_folder(bundle, tmp_path):
    folder, output = tmp_path / "drop", tmp_path / "rows.csv"
    (first,) = write_photos(folder, 0, [0])
    photo(1).save(tmp_path / "whole.jpg")
    upload = (tmp_path / "whole.jpg").read_bytes()
    (folder / "slow.jpg").write_bytes(upload[:900])

    def wait_for(labels):
        deadline = time.monotonic() + 60
        while not (output.exists() and [row["label"] for row in read_rows(output)] == labels):
            assert time.monotonic() < deadline, output.read_text()
            time.sleep(0.05)

    with subprocess.Popen(
        [*FOBOR, "serve-batch", bundle, folder, "-o", output, "--watch"], stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            wait_for(["bolts"])  # the stalled upload gets no error row
            (folder / "slow.jpg").write_bytes(upload)
            wait_for(["bolts", "nuts"])
            photo(2).save(first)
            wait_for(["bolts", "nuts", "washers"])  # the name is used again, and the earlier verdict stays
        finally:
            run.send_signal(signal.SIGTERM)
        assert "3 photos" in run.stderr.read()
    assert run.returncode == 0
