"""Tile sizes, from a target's facts and the problem's sizes. Nothing is timed, so a first call only compiles."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from ..backends import registry
from ..compiler.ir import Target
from ..runtime.sizes import cdiv, next_power_of_2
from ..runtime.targets import chosen_target, multiprocessor_count, simulated_multiprocessors

_MATRIX_UNITS = frozenset({"mma", "wgmma", "mfma", "wmma", "dpas"})
_FEWEST_KEYS, _MOST_KEY_PARTS = 128, 64  # in a part, and of parts: past these, merging costs more than it saves
_SHORTEST_PART, _MOST_PARTS = 512, 16  # the same for K
_STAGING = 16384  # bytes of shared memory that deep rings leave for the result on its way out

# A product's costs, fitted on Hopper. The unit is one multiplication on one multiprocessor, at the best tile's speed.
_CACHED_BYTE_COST = 30  # from L2
_MEMORY_BYTE_COST = 160  # while every multiprocessor is reading
_PARTIAL_SUM_COST = 1000  # to write one and read it back
_LAUNCH_COST = 15_000_000  # of the kernel that adds the parts
_NOT_HIDDEN = 0.3  # the share of the shorter of computing and reading that the longer does not hide

_DPAS_STEP_ELEMENTS = {1: 4096, 2: 1024}  # of attention's keys, forward and backward; more make Intel's compiler spill
_LONGEST_WHOLE_ROW = 16384  # a longer row does not fit in registers, and is read in chunks


@dataclass(frozen=True, eq=False)  # there is one for each device and target, and identity is quick to hash
class Machine:
    target: Target
    processors: int  # programs that run at once, if each fills a multiprocessor or a core

    @property
    def is_gpu(self) -> bool:
        return self.target.subgroup_size > 1

    def warps(self, lanes: int) -> int:
        return max(1, lanes // self.target.subgroup_size) if self.is_gpu else 4


@dataclass(frozen=True)
class Tiling:
    """A program owns `rows` by `columns` of the result. In attention it owns `rows` and steps by `columns`."""

    rows: int
    columns: int
    depth: int = 0  # the step along K, in a matrix product
    warps: int = 4
    stages: int = 2
    parts: int = 1  # how many programs share the sum over K, or over the keys
    is_swapped: bool = False  # whether a product is computed as its transpose


class _Tile(NamedTuple):
    """A candidate for a matrix product."""

    rows: int
    columns: int
    lanes: int
    speed: float  # roughly, as a share of the largest tile's
    is_swapped: bool = False


_SMALL_TILES = [_Tile(64, 64, 128, 0.5), _Tile(32, 64, 128, 0.3), _Tile(16, 32, 128, 0.1)]
_MATRIX_TILES = [_Tile(128, 128, 256, 1.0), _Tile(64, 128, 256, 0.8), *_SMALL_TILES]
_MOST_PER_LANE = 64  # elements of a tile that is held twice
_WGMMA_ROWS = 64  # it needs that many, so a product with far fewer is computed as its transpose
_NARROW_WGMMA_TILE = _Tile(64, 32, 128, 0.4)
_WGMMA_TILES = [_Tile(128, 256, 256, 1.0), _Tile(128, 128, 256, 0.9), _Tile(64, 128, 128, 0.7), _Tile(64, 64, 128, 0.5)]


def machine_of(tensor: torch.Tensor) -> Machine:
    return _machine(tensor.device, chosen_target())


@cache
def _machine(device: torch.device, name: str | None) -> Machine:
    _, target = registry.by_name(name) if name else registry.by_device(device)
    if device.type == "cpu":
        return Machine(target, torch.get_num_threads() if target.vendor == "cpu" else simulated_multiprocessors(2))
    facts = torch.get_device_module(device).get_device_properties(device)
    return Machine(target, multiprocessor_count(facts))


# What `torch.backends.cuda.matmul.fp32_precision` reads. The attribute itself takes half as long as a launch.
_fp32_precision = getattr(torch._C, "_get_fp32_precision_getter", lambda backend, operator: "")


def dot_precision(dtype: torch.dtype) -> str | None:
    """float32 products are exact unless PyTorch has been told to allow tf32. None is the target's default."""
    allowed = dtype == torch.float32 and _fp32_precision("cuda", "matmul") == "tf32"
    return None if allowed else "ieee"


def _at_most(tile: int, size: int, least: int) -> int:
    return max(least, min(tile, next_power_of_2(size)))


def _stages(machine: Machine, most: int, stage_bytes: int, other_bytes: int = 0) -> int:
    room = machine.target.shared_memory_limit - other_bytes - 4096  # barriers, reductions and alignment
    return max(1, min(most, room // stage_bytes))


def _product_tiles(machine: Machine, m: int, itemsize: int, is_fp8: bool) -> list[_Tile]:
    capabilities = machine.target.capabilities
    if itemsize == 2 and "wgmma" in capabilities:
        if m <= _WGMMA_ROWS // 2:
            return [_Tile(max(16, next_power_of_2(m)), _WGMMA_ROWS, 128, 1.0, is_swapped=True)]
        return [*_WGMMA_TILES, _NARROW_WGMMA_TILE]
    choices = _SMALL_TILES
    if itemsize <= 2 and capabilities & _MATRIX_UNITS:
        choices = _WGMMA_TILES if "wgmma" in capabilities else _MATRIX_TILES
    if is_fp8 and machine.target.imprecise_fp8_sums:  # each step's product needs registers beside the total's
        return [tile for tile in choices if tile.rows * tile.columns <= _MOST_PER_LANE * tile.lanes]
    return choices


@lru_cache(4096)
def for_product(machine: Machine, batch: int, m: int, n: int, k: int, itemsize: int, is_fp8: bool = False) -> Tiling:
    if not machine.is_gpu:
        rows = _at_most(128, m, 1 if m == 1 else 16)
        return Tiling(rows, _at_most(128 if rows > 16 else 64, n, 16), _at_most(128, k, 16))
    from_memory = batch * (m + n) * k * itemsize * _MEMORY_BYTE_COST / machine.processors

    def count(tile: _Tile) -> int:
        return batch * cdiv(m, tile.rows) * cdiv(n, tile.columns)

    def time(tile: _Tile, parts: int) -> float:
        """Of the busiest processor."""
        fetched = (min(tile.rows, m) + min(tile.columns, n)) * itemsize * _CACHED_BYTE_COST
        each = max(tile.rows * tile.columns / tile.speed, fetched) * k / parts
        shorter, longer = sorted([cdiv(count(tile) * parts, machine.processors) * each, from_memory])
        adding = _LAUNCH_COST + _PARTIAL_SUM_COST * parts * batch * m * n / machine.processors
        return longer + _NOT_HIDDEN * shorter + (adding if parts > 1 else 0)

    def splits(tile: _Tile) -> range:
        return range(1, 1 + max(1, min(machine.processors // count(tile), k // _SHORTEST_PART, _MOST_PARTS)))

    candidates = [(tile, parts) for tile in _product_tiles(machine, m, itemsize, is_fp8) for parts in splits(tile)]
    tile, parts = min(candidates, key=lambda candidate: time(*candidate))
    step_bytes, most_stages = (128, 4) if machine.target.shared_memory_limit > 2**16 else (64, 2)
    # A program that has a multiprocessor to itself must keep enough bytes in flight to cover memory's latency.
    is_alone = count(tile) * parts <= machine.processors
    if itemsize == 2 and "wgmma" in machine.target.capabilities and (is_alone or tile.is_swapped):
        step_bytes, most_stages = 256 if tile.rows + tile.columns <= 128 else 128, 8
    depth = _at_most(step_bytes // itemsize, k, 32 if itemsize == 1 else 16)
    stages = _stages(machine, most_stages, (tile.rows + tile.columns) * depth * itemsize, _STAGING * (most_stages > 4))
    return Tiling(tile.rows, tile.columns, depth, machine.warps(tile.lanes), stages, parts, tile.is_swapped)


@lru_cache(4096)
def for_attention(machine: Machine, own: int, other: int, head: int, itemsize: int, held: int, masked: bool) -> Tiling:
    """A program keeps `held` tiles of its own rows (1 forward, 2 backward), and streams two of the other length."""
    if not machine.is_gpu:
        return Tiling(_at_most(128, own, 1 if own == 1 else 16), _at_most(64, other, 16))
    if itemsize == 2 and head <= 128 and "dpas" in machine.target.capabilities:
        # Each subgroup has 8 rows, and all of a step's tiles pass through its registers. Stages only prefetch.
        rows, step = _at_most(128, own, 16), _at_most(min(64, _DPAS_STEP_ELEMENTS[held] // head), other, 16)
        return Tiling(rows, step, 0, max(8, rows // 8), 3)
    rows, step, lanes = 64, 32, 128
    if itemsize == 2 and head <= 128 and "wgmma" in machine.target.capabilities:
        rows, step, lanes = 128, 64 if held > 1 or masked or own < _WGMMA_ROWS else 128, 256
    elif itemsize == 2 and head <= 128:
        rows, step, lanes = (128, 64, 256) if held == 1 else (64, 32, 256)
    elif head * itemsize > 512:
        rows, step = 32, 16
    rows, step, row_bytes = _at_most(rows, own, 16), _at_most(step, other, 16), head * itemsize
    while rows > 16 and (held * rows + 2 * step) * row_bytes > 0.75 * machine.target.shared_memory_limit:
        rows, step = rows // 2, max(16, step // 2)
    stages = _stages(machine, 3 if step < 128 else 2, 2 * step * row_bytes, (held + 1) * rows * row_bytes)
    return Tiling(rows, step, 0, machine.warps(lanes if rows > 64 else min(lanes, 128)), stages)


def share_of_keys(machine: Machine, tiling: Tiling, programs: int, keys: int) -> int:
    """How many keys a program takes: all, unless that leaves processors idle."""
    fewest = max(_FEWEST_KEYS, 8 * tiling.rows)  # or the parts' results would weigh as much as their keys
    parts = min(machine.processors // programs, keys // fewest, _MOST_KEY_PARTS)
    return tiling.columns * cdiv(keys, tiling.columns * parts) if parts > 1 else keys


@lru_cache(4096)
def for_rows(machine: Machine, length: int, live: int = 1) -> Tiling:
    """Short rows share a program. `live` is how many tiles the kernel holds at once."""
    whole = _LONGEST_WHOLE_ROW // live
    columns = next_power_of_2(max(length, 1)) if length <= whole else 4096
    rows = max(1, (2048 if machine.is_gpu else 4096) // columns)
    return Tiling(min(rows, 128), columns, 0, machine.warps(min(512, max(128, columns * live // 16))))
