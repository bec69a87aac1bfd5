"""Running a function in a new process, which starts with free GPU memory and whose crash ends only itself."""

import os
from collections.abc import Callable
from typing import Any

from loky import BrokenProcessPool, ProcessPoolExecutor

from fobor.errors import FoborError
from fobor.system.machine import cause_of


def in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """The function's result. Whatever goes wrong there is a FoborError here.

    All that it prints goes to standard error, since native libraries would otherwise spoil a report in JSON.
    """
    executor = ProcessPoolExecutor(1, initializer=os.dup2, initargs=(2, 1))
    try:
        return executor.submit(function, *arguments).result()
    except BrokenProcessPool:
        raise FoborError("its process crashed") from None
    except Exception as error:  # native libraries raise every kind of error
        raise FoborError(cause_of(error)) from None
    finally:
        executor.shutdown(kill_workers=True)
