"""What a case of the corpus is, and the list of them all. It keeps to public API, for replays on older trees."""

import importlib
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.cases import Described, Inputs, attention, matmul, memory
from tilewright.tools.tensor_descriptor import TensorDescriptor

FAMILIES = ("sm_90a", "sm_80", "sm_100", "gfx942", "gfx950", "bmg", "cpu")


@dataclass(frozen=True)
class Launch:
    kernel: object
    grid: tuple
    args: tuple
    meta: dict
    outputs: tuple = ()
    expected: Callable | None = None  # the outputs by PyTorch. It is called before the launch.

    def gives(self, *outputs, by):
        return replace(self, outputs=outputs, expected=by)

    def specialisation(self):
        """Launches that agree in this compile to the same code."""

        def kind(value):
            if isinstance(value, TensorDescriptor):
                return kind(value.base), list(value.block_shape), list(map(kind, (*value.shape, *value.strides)))
            if isinstance(value, torch.Tensor):
                return str(value.dtype), value.untyped_storage().nbytes() >= 2**30 - 16
            return (value == 1, math.gcd(value, 16), value.bit_length() > 31) if type(value) is int else type(value)

        function = self.kernel.fn
        return repr((function.__module__, function.__name__, list(map(kind, self.args)), sorted(self.meta.items())))

    def source(self):
        return Path(inspect.getsourcefile(self.kernel.fn)).read_text("utf-8")


def launch(kernel, grid, *args, **meta):
    """Constants go by keyword."""
    return Launch(kernel, grid, args, meta)


@dataclass(frozen=True)
class Tensors:
    """Makes a case's arguments: blank ones of a real model's size to compile with, or small random ones to run on."""

    small: bool = False
    device: str = "cpu"
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def size(self, real, small):
        return small if self.small else real

    def for_benchmarks(self):
        return Inputs("cpu", multiprocessors=132, blank=True)

    def _made(self, shape, dtype, values):
        return values().to(self.device, dtype) if self.small else torch.empty(shape, dtype=dtype)

    def zeros(self, *shape, dtype=torch.bfloat16):
        return self._made(shape, dtype, lambda: torch.zeros(shape))

    def normal(self, *shape, dtype=torch.bfloat16, spread=1.0):
        return self._made(shape, dtype, lambda: torch.randn(shape, generator=self.generator) * spread)

    def uniform(self, *shape, dtype=torch.float32):
        return self._made(shape, dtype, lambda: torch.rand(shape, generator=self.generator))

    def integers(self, low, high, *shape, dtype=torch.int32):
        return self._made(shape, dtype, lambda: torch.randint(low, high, shape, generator=self.generator))

    def distinct(self, high, *shape, dtype=torch.int32):
        count = math.prod(shape)
        return self._made(shape, dtype, lambda: torch.randperm(high, generator=self.generator)[:count].view(shape))


@cache
def library_cases():
    """Each function `case_<name>(tensors)` in kernels/<topic>.py, as "<topic>.<name>"."""
    cases = {}
    for path in sorted((Path(__file__).parent / "kernels").glob("*.py")):
        module = importlib.import_module(f"{__package__}.kernels.{path.stem}")
        own = {name: value for name, value in vars(module).items() if name.startswith("case_")}
        cases |= {f"{path.stem}.{name.removeprefix('case_')}": value for name, value in own.items()}
    return cases


def _from_benchmark(given):
    def argument(value):
        return TensorDescriptor.from_tensor(value.tensor, value.block) if isinstance(value, Described) else value

    module, name = given.kernel.split(".")
    kernel = getattr(importlib.import_module(f"benchmarks.kernels.{module}"), name)
    return Launch(kernel, given.grid, tuple(map(argument, given.args)), dict(given.meta))


def _benchmark_launches(row, config, tensors):
    allowed = torch.backends.cuda.matmul.allow_tf32  # which building a row may set
    launches = row.build(tensors.for_benchmarks()).launches(config)
    torch.backends.cuda.matmul.allow_tf32 = allowed
    return launches


def _benchmark_launch(row, config, number, tensors):
    return _from_benchmark(_benchmark_launches(row, config, tensors)[number])


@cache
def benchmark_cases(every_config=False):
    """The rows of the GPU's table, each at its first configuration. Rows that compile alike are one case."""
    cases, seen = {}, set()
    rows = [row for table in (matmul, attention, memory) for row in table.rows(tiny=False)]
    # First configurations come first, so that they have the same names with the others as without.
    for rank in range(max(len(row.configs) for row in rows) if every_config else 1):
        for row in (row for row in rows if rank < len(row.configs)):
            launches = _benchmark_launches(row, row.configs[rank], Tensors())
            for number, given in enumerate(launches):
                if (specialisation := _from_benchmark(given).specialisation()) not in seen:
                    seen.add(specialisation)
                    words = row.name.split() + [given.kernel.rpartition("_")[2]] * (len(launches) > 1)
                    name = "benchmark." + "_".join(words).replace("^", "p") + f".config{rank}" * (rank > 0)
                    cases[name] = partial(_benchmark_launch, row, row.configs[rank], number)
    return cases


def all_cases(only="", every_config=False):
    """By name, the functions from `Tensors` to a `Launch`. `only` is a regular expression to search names for."""
    cases = library_cases() | benchmark_cases(every_config)
    return {name: case for name, case in cases.items() if re.search(only, name)}
