"""`swiglu`, the gate in Llama's feed-forward layers."""

from __future__ import annotations

from typing import no_type_check

from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit
from ..runtime.sizes import cdiv
from .arguments import FLOATS, broadcast, check_dtypes, check_tensors, common_shape
from .configurations import for_rows, machine_of
from .epilogues import silu, silu_gradient
from .registration import primitive, public
from .replay import launch
from .tiles import as_rows, load_tile, rows_of, store_tile, widened

_COLUMNS = 2048  # the most that a program takes of a row


@jit
@no_type_check
def swiglu_either_way(inputs, outputs, height, n, ROWS: tl.constexpr, BN: tl.constexpr):
    """From (gate, up) the result; from (upstream, gate, up) the two gradients."""
    strips = tl.cdiv(n, BN)
    i, j = rows_of(tl.program_id(0) // strips, ROWS), rows_of(tl.program_id(0) % strips, BN)
    tiles = [widened(load_tile(x, i, j, height, n)) for x in inputs]
    if len(tiles) == 2:
        gate, up = tiles
        results = (silu(gate) * up,)
    else:
        upstream, gate, up = tiles
        results = (silu_gradient(upstream * up, gate)[0], upstream * silu(gate))
    for out, result in zip(outputs, results):
        store_tile(out, result, i, j, height, n)


def _launch(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    """Dense tensors are one long row. Others, such as the halves of one projection, go row by row."""
    size = inputs[0].numel()
    if not size:
        return
    n = size if all([x.is_contiguous() for x in inputs]) else inputs[0].shape[-1]
    tiling = for_rows(machine_of(inputs[0]), min(n, _COLUMNS))
    rows, columns = (1, _COLUMNS) if n == size else (tiling.rows, tiling.columns)
    read, written = tuple([as_rows(x, n) for x in inputs]), tuple([(out, n, 1) for out in outputs])
    grid = (cdiv(size // n, rows) * cdiv(n, columns),)
    launch(swiglu_either_way, grid, read, written, size // n, n, ROWS=rows, BN=columns, num_warps=tiling.warps)


@primitive(
    "_swiglu_backward(Tensor upstream, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    lambda upstream, gate, up: (gate.new_empty(gate.shape), up.new_empty(up.shape)),
)
def _gradients(outputs: tuple[Tensor, Tensor], *inputs: Tensor) -> None:
    _launch(inputs, outputs)


@primitive(
    "_swiglu(Tensor gate, Tensor up) -> Tensor",
    lambda gate, up: gate.new_empty(gate.shape),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lambda ctx, upstream: _gradients(upstream, *ctx.saved_tensors),
)
def _swiglu(out: Tensor, *inputs: Tensor) -> None:
    _launch(inputs, (out,))


@public("swiglu(Tensor gate, Tensor? up=None) -> Tensor")
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Given one tensor, it takes the halves of the last axis as `gate` and `up`."""
    check_tensors("swiglu", gate=gate, up=up, optional=("up",))
    check_dtypes("swiglu", FLOATS, gate=gate)
    check_dtypes("swiglu", (gate.dtype,), up=up)
    if up is None:
        if gate.ndim == 0 or gate.shape[-1] % 2:
            raise ValueError(f"swiglu: without up, the last axis must be even, but gate has shape {tuple(gate.shape)}")
        gate, up = gate.chunk(2, -1)
    shape = common_shape(gate.shape, up.shape)
    return _swiglu(broadcast("swiglu", "gate", gate, shape), broadcast("swiglu", "up", up, shape))
