"""What the inexact kernels compute, in NumPy and fp64, and how far rounding can take a right answer from it.

A reference is called with the launch's inputs, and gives values and bounds. Where a value is NaN or infinite the result
must be the same. An infinite bound says that the order of a sum decides whether it overflows, and allows anything.
"""

from dataclasses import dataclass

import numpy as np

_ROUNDING = 2.0**-23  # of one operation in fp32, even if it truncates
_LARGEST, _SMALLEST = float(np.finfo("f4").max), float(np.finfo("f4").tiny)
_FP8_SUM_ROUNDING = 2.0**-13  # Hopper adds fp8 products in about 14 bits
_LOG_OF_BASE = {"exp": 1.0, "exp2": np.log(2)}
_EXP_ERROR = 256 * _ROUNDING  # docs/maths.md, and the rounding of the argument, wherever the result is a normal float


def _matrix(flat, rows, columns):
    return flat[: rows * columns].reshape(rows, columns)


def _in_fp32_range(x):
    return np.where(abs(x) > _LARGEST, x * np.inf, np.where(abs(x) < _SMALLEST, 0, x))


@dataclass(frozen=True)
class _RunningTotal:
    x: str
    shape: tuple
    block: int
    exp: str
    first: float

    def tiles(self, inputs):
        return np.split(_matrix(inputs[self.x], *self.shape), range(self.block, self.shape[1], self.block), axis=1)

    def power(self, x):
        return _in_fp32_range(np.exp(x * _LOG_OF_BASE[self.exp]))

    @property
    def relative_error(self):
        return self.shape[1] * _ROUNDING + (self.shape[1] // self.block + 2) * _EXP_ERROR


@dataclass(frozen=True)
class GatedSum(_RunningTotal):
    gates: str | bool

    def __call__(self, inputs):
        tiles, total = self.tiles(inputs), np.full(self.shape[0], self.first)
        magnitude, is_open = abs(total), np.zeros(len(total), bool)
        exponents = _matrix(inputs[self.gates], len(total), len(tiles)).T if self.gates else [0.0] * len(tiles)
        for tile, gate in zip(tiles, map(self.power, exponents)):
            error = magnitude * self.relative_error
            may_overflow, must_overflow = (magnitude + error) * gate > _LARGEST, (abs(total) - error) * gate > _LARGEST
            is_open |= np.isfinite(total) & may_overflow & ~must_overflow
            total = _in_fp32_range(total * gate) + tile.sum(1)
            magnitude = magnitude * gate + abs(tile).sum(1)
        return total, np.where(is_open, np.inf, np.where(np.isfinite(total), magnitude * self.relative_error, 0))


@dataclass(frozen=True)
class OnlineSoftmax(_RunningTotal):
    top: float

    def __call__(self, inputs):
        total, top = np.full(self.shape[0], self.first), np.full(self.shape[0], float(np.float32(self.top)))
        for tile in self.tiles(inputs):
            new_top = np.fmax(top, np.fmax.reduce(tile, 1))
            total, top = total * self.power(top - new_top) + self.power(tile - new_top[:, None]).sum(1), new_top
        return total, np.nan_to_num(total * self.relative_error)


@dataclass(frozen=True)
class Attention:
    queries: str
    keys: str
    values: str
    sizes: tuple
    scale: float
    exp: str
    causal: bool
    dtype: str

    def __call__(self, inputs):
        rows, length, head = self.sizes
        q, scale = _matrix(inputs[self.queries], rows, head), float(np.float32(self.scale)) * _LOG_OF_BASE[self.exp]
        k, v = (_matrix(inputs[name], length, head) for name in (self.keys, self.values))
        scores = np.where(np.tri(rows, length, dtype=bool) | (not self.causal), q @ k.T * scale, -np.inf)
        scores -= scores.max(1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(1, keepdims=True))
        out = np.exp(scores) @ v
        # If every score of a row is within `slack`, every weight is within a factor of exp(2 * slack).
        slack = (abs(q) @ abs(k).T).max(1, keepdims=True) * abs(scale) * (head + 4) * _ROUNDING + _EXP_ERROR
        most, least = np.exp(np.minimum(scores + 2 * slack, 0)), np.exp(scores - 2 * slack)
        moved = np.einsum("ij,ijd->id", most - least, abs(v[None] - out[:, None]))
        narrowed = {"float16": 2.0**-10, "bfloat16": 2.0**-7}[self.dtype] * (most @ abs(v))
        return out, moved + narrowed + length * _ROUNDING * abs(v).max()


@dataclass(frozen=True)
class Product:
    a: str
    b: str
    sizes: tuple
    imprecise_terms: int  # how many products in a row may be added with fewer bits than fp32 has

    def __call__(self, inputs):
        rows, columns, depth = self.sizes
        a, b = _matrix(inputs[self.a], rows, depth), _matrix(inputs[self.b], columns, depth)
        out, magnitude = np.einsum("ik,jk->ij", a, b), np.einsum("ik,jk->ij", abs(a), abs(b))
        relative = depth * _ROUNDING + self.imprecise_terms * _FP8_SUM_ROUNDING
        return out, np.where(np.isfinite(out), magnitude * relative, 0)
