"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

PATH = click.Path()


def given(values: dict[str, Any]) -> dict[str, Any]:
    """What the user set, so that each default is written once, in the API."""
    return {name: value for name, value in values.items() if value is not None and value is not False and value != ()}


def say(message: object) -> None:
    """On standard error, unless --quiet."""
    from fobor.system.progress import log

    log.info("%s", message)


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--trust-engine", is_flag=True, help="Load a TensorRT engine that was compiled elsewhere."),
        click.option("--threads", type=int, help="CPU threads for the engine. Default: all usable cores."),
        click.option("--workers", type=int, help="Decode processes. Default: one a usable core."),
        click.option(
            "--batch-size", type=int, help="Photos a batch. Default: 4 or 8 on a CPU; on a GPU what fits, up to 256."
        ),
        click.option("--engine", help="auto (default), tensorrt, openvino, onnxruntime or pytorch."),
        click.option("--device", help="auto (default), cpu, cuda for every GPU, or cuda:N,M."),
    ):
        command = option(command)
    return command
