"""A decode worker: a process that takes jobs on standard input, so that a crash or a hang ends only itself."""

import faulthandler
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fobor.inputs.photos.memory import NeedsMemoryError, allowance

# What a worker may hold besides its photo: Python, its libraries and their threads' stacks.
OWN_BYTES = 256 * 10**6


@dataclass(frozen=True)
class Failure:
    """Why a photo could not be read. It is `lasting` if the file's content is at fault, so a retry is no use.

    `needed` is the memory, in bytes, that a photo would take which was refused for its size.
    """

    cause: str
    lasting: bool = True
    needed: int = 0


def attempt(job: Callable[[Any], Any], source: Any) -> Any:
    """The job's result, or a Failure."""
    if isinstance(source, Failure):
        return source
    try:
        return job(source)
    except FileNotFoundError:
        return Failure(
            "a link to nothing" if isinstance(source, str | os.PathLike) and os.path.islink(source) else "no such file"
        )
    except NeedsMemoryError as error:
        return Failure(str(error), lasting=False, needed=error.needed)
    except MemoryError:
        return Failure("not enough memory to decode it", lasting=False)
    except Exception as error:  # decoders raise every kind of error on damaged files
        if isinstance(error, OSError) and error.strerror:
            return Failure(error.strerror, lasting=False)
        return Failure(" ".join(str(error).split()) or type(error).__name__)


def _limit_memory(limit: int) -> None:
    """Have Linux stop a decoder that asks for far more than the photo's header showed."""
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the main process may have work to finish, and then ends this one
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "w") as nowhere:
        # C decoders print their complaints, which are in the Failure already.
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    warnings.simplefilter("ignore")
    Image.MAX_IMAGE_PIXELS = None  # `decode` has its own limit
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        job, sources, timeout, allowed, limit = pickle.load(requests)
        allowance.set(allowed)
        _limit_memory(limit + OWN_BYTES)
        # The watchdog is a C thread, so it fires even while a decoder holds the interpreter.
        faulthandler.dump_traceback_later(timeout, exit=True, file=2)
        results = [attempt(job, source) for source in sources]
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(results, replies, protocol=5)
        replies.flush()
        del sources, results  # an idle worker would hold them until its next job
