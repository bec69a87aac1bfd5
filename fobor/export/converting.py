"""A torch encoder as a graph on disk, in one of the precisions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from fobor.bundle.bundle import ENCODER_GRAPH, ENCODER_WEIGHTS, INPUT
from fobor.bundle.precisions import PRECISIONS
from fobor.export import graph as graphs
from fobor.export.ordered_sums import order_sums
from fobor.export.quantise import quantise
from fobor.network.encoder import Encoder, EncoderSpec
from fobor.runtime.engines.base import Graph
from fobor.runtime.self_test import self_test_pixels
from fobor.system.files import digest, file_digest
from fobor.system.progress import progress

RANGE_VIEWS = 16


def save_encoder(
    spec: EncoderSpec,
    weights: dict[str, Tensor],
    precision: str,
    target: str,
    known: Sequence[np.ndarray],
    folder: Path,
) -> Graph:
    """int8 takes its ranges from the first few `known` photos."""
    encoder, views, side = (
        Encoder(replace(spec, half=PRECISIONS[precision].half), weights),
        1 + len(spec.views),
        len(known[0]),
    )
    if PRECISIONS[precision].quantised:
        # The self-test's patterns widen the ranges for photos unlike the known ones.
        photos = np.concatenate([known[: max(1, RANGE_VIEWS // views)], self_test_pixels(side)])
        batches = np.array_split(photos, -(-len(photos) * views // 4))
        encoder = Encoder(*quantise(encoder, progress(batches, "Measuring ranges", "batches"), target))
    example, path = torch.zeros(2, side, side, 3, dtype=torch.uint8), folder / ENCODER_GRAPH
    proto = graphs.convert(encoder, {INPUT: example}, spec.outputs, encoder.backbone, folder / ENCODER_WEIGHTS)
    if target == "cpu":  # a GPU's engines need the usual operators, to fuse them
        order_sums(proto.graph)
    path.write_bytes(proto.SerializeToString())
    name = digest(file_digest(path), file_digest(folder / ENCODER_WEIGHTS))
    return Graph(path, name, spec.outputs, side, views, precision, msgspec.to_builtins(encoder.spec))
