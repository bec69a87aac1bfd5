"""Running a function in a new process, which starts with free GPU memory and whose crash ends only itself."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fobor.errors import check
from fobor.system.machine import cause_of

T = TypeVar("T")

START = "import sys; sys.path[:] = sys.argv[1:]; from fobor.analysis.isolation import main; main()"


def in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """The function's result. Whatever goes wrong there is a FoborError here, and its warnings go to standard error."""
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder) / "reply"  # a file, since native libraries print to standard output
        job = pickle.dumps((function, arguments, reply))
        ran = subprocess.run([sys.executable, "-c", START, *sys.path], input=job, stdout=subprocess.DEVNULL)
        check(ran.returncode == 0 and reply.exists(), f"it crashed, with exit code {ran.returncode}")
        result, cause = pickle.loads(reply.read_bytes())
    check(cause is None, cause)
    return result


def main() -> None:
    function, arguments, reply = pickle.load(sys.stdin.buffer)
    outcome: tuple[Any, str | None]
    try:
        outcome = function(*arguments), None
    except Exception as error:  # native libraries raise every kind of error
        outcome = None, cause_of(error)
    reply.write_bytes(pickle.dumps(outcome))
