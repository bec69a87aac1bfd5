"""The command line: it parses, calls the Python API and prints. Heavy imports wait until a command runs."""

import atexit
import gc
import sys
from typing import Any

import click

from fobor import FoborError, __version__
from fobor.cli import building, inspecting, serving, updating


def _skip_last_collection() -> None:
    """As Python exits it searches for garbage, which is a tenth of a short run. PyTorch reports leaks without that."""
    if "torch" not in sys.modules:
        gc.freeze()


class _Commands(click.Group):
    """Ordinary mistakes end in one message and no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        import logging

        from fobor.system.signals import unwinding

        handler = logging.StreamHandler(sys.stderr) if sys.stderr else logging.NullHandler()
        log = logging.getLogger("fobor")
        log.addHandler(handler)
        log.setLevel(logging.WARNING if ctx.params["quiet"] else logging.INFO)
        log.propagate = False
        try:
            with unwinding():
                return super().invoke(ctx)
        except FoborError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            raise click.ClickException(
                f"{error.filename}: {error.strerror}." if error.filename else str(error)
            ) from None
        except MemoryError:
            raise click.ClickException(
                "out of memory. Close other programs, or use a smaller backbone or batch."
            ) from None
        finally:
            log.removeHandler(handler)
            log.setLevel(logging.NOTSET)
            log.propagate = True

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="fobor")
@click.option("-q", "--quiet", is_flag=True, help="Show only warnings and errors on standard error.")
def main(quiet: bool) -> None:
    """Name the classes you care about from a few photos of each, and say "unknown" for all else."""
    atexit.register(_skip_last_collection)


for _command in (
    building.train,
    building.export,
    serving.serve_batch,
    serving.serve,
    inspecting.evaluate,
    inspecting.explain,
    updating.teach,
    updating.review,
    updating.calibrate,
    updating.undo,
    inspecting.bench,
    inspecting.info,
    inspecting.check,
    building.demo,
    inspecting.completion,
):
    main.add_command(_command)
