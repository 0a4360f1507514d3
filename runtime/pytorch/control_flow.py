"""Lets a launch stand in a branch of `torch.cond` or the body of `torch.while_loop`.

PyTorch looks for the inputs that such a graph writes, and fails on an operator that writes a list of tensors, as ours
does. So it is shown a copy of the graph, in which each of those tensors is written on its own.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from . import internals

_WRITTEN = 3  # the place of that list among the operator's arguments


def _launches(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    return graph.find_nodes(op="call_function", target=torch.ops.tilewright.launch.default)


def _with_separate_writes(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    if not _launches(module.graph):
        return module
    graph = copy.deepcopy(module.graph)
    for launch in _launches(graph):
        written: Any = launch.args[_WRITTEN]
        with graph.inserting_before(launch):
            for tensor in written:
                graph.call_function(torch.ops.aten.zero_.default, (tensor,))
        graph.erase_node(launch)
    return torch.fx.GraphModule(module, graph)


@functools.cache
def allow_launches_in_control_flow() -> None:
    def extend(find: Callable[..., Any]) -> Callable[..., Any]:
        return lambda module, *args, **kwargs: find(_with_separate_writes(module), *args, **kwargs)

    with contextlib.suppress(internals.UnsupportedPyTorch):  # launches elsewhere in a graph do not need it
        internals.rewrite("find_written_inputs", extend)
