"""Small changes to ONNX graphs, which export, teach and the engines share."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import deepcopy

import onnx


def set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = deepcopy(nodes)  # some of them belong to the graph
    del graph.node[:]
    graph.node.extend(copies)


def needed(
    nodes: Sequence[onnx.NodeProto], results: Iterable[str], given: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that those results depend on, in order, where some values are `given`."""
    wanted, found = set(results), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(name for name in _inputs([node]) if name not in given)
            found.append(node)
    return found[::-1]


def prune(graph: onnx.GraphProto) -> None:
    """Take out the nodes and weights that no output depends on, such as those of a scout that the head does not use."""
    set_nodes(graph, needed(graph.node, (value.name for value in graph.output)))
    used = set(_inputs(graph.node))
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in used:
            del graph.initializer[place]


def _inputs(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """The values that the nodes read. An If reads those that its branches do."""
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs(attribute.g.node)
