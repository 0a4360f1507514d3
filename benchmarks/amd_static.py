"""Compares the AMD code that Tilewright and Triton make of the same kernels, with no GPU.

`python -m benchmarks.amd_static [REGEX]` needs Triton installed. Counts are not times: they show only that neither
compiler does more work, or takes more room, than the other. Each kernel's result is first checked in the simulator.
"""

from __future__ import annotations

import argparse
import itertools
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import tilewright as tw
from tilewright.backends import registry
from tilewright.compiler.evaluate.banks import counting_bank_conflicts

from .cases import Launch
from .compilers import TILEWRIGHT, TRITON

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
ALLOWED = 1.1  # times Triton's figure
_PRODUCTS = (
    ("whole_tiles.unmasked", "nn", 32),
    ("matmul.advanced", "nn", 32),
    ("matmul.advanced", "nt", 64),
    ("matmul.wrapped", "nn", 64),
)


@dataclass(frozen=True)
class Row:
    name: str
    launch: Launch
    result: torch.Tensor
    expected: torch.Tensor


@dataclass(frozen=True)
class Figures:
    vgprs: int  # accumulation registers included
    lds: int
    instructions: int  # in the loop with the most matrix instructions, or in the whole kernel if there is none
    spills: int

    @staticmethod
    def of(compiled: Any) -> Figures:
        text = compiled.asm["amdgcn"]
        vgprs, spills = (int(re.findall(rf"\.vgpr_{field}: +(\d+)", text)[0]) for field in ("count", "spill_count"))
        return Figures(vgprs, compiled.metadata.shared, len(main_loop(text)), spills)


def main_loop(assembly: str) -> list[str]:
    """A loop is the basic blocks that can all reach one another."""
    blocks, label = {"entry": list[str]()}, "entry"
    edges: dict[str, set[str]] = {label: set()}
    for line in assembly[: assembly.index(".Lfunc_end0")].splitlines():
        ended = blocks[label][-1].split()[0] if blocks[label] else ""
        named, instruction = re.match(r"(\.LBB\w+):", line), re.match(r"\t[a-z]", line)
        if named or instruction and "branch" in ended:
            following = named[1] if named else f"{label}+"
            edges[label] |= set() if ended in ("s_branch", "s_endpgm") else {following}
            label, blocks[following], edges[following] = following, [], set()
        if instruction:
            blocks[label].append(line.strip())
            edges[label].update(re.findall(r"branch\w* (\.LBB\w+)", line))
    for middle, start in itertools.product(edges, edges):
        edges[start] |= edges[middle] if middle in edges[start] else set()
    loops = [[line for b in blocks if b in edges[a] and a in edges[b] for line in blocks[b]] for a in blocks]
    candidates = [*filter(None, loops)] or [[line for block in blocks.values() for line in block]]
    return max(candidates, key=lambda body: (sum("mfma" in line or "wmma" in line for line in body), -len(body)))


def wave_size(target: str) -> int:
    return registry.by_name(target)[1].subgroup_size


def rows(target: str) -> Iterator[Row]:
    torch.manual_seed(0)
    wide = {"num_warps": 256 // wave_size(target)}  # with fewer threads, both compilers spill on the larger tiles
    for size in (16, 32) if target.startswith("gfx9") else (16,):
        options = {"num_warps": 4, "num_stages": 2, "matrix_instr_nonkdim": size}
        a, b = torch.randn(2, 128, 128).half()
        for kernel, order, depth in _PRODUCTS:
            c, right = torch.empty_like(a), b.T if order == "nt" else b
            args = (a, right, c, 128, 128, 128, *a.stride(), *right.stride(), 128)
            meta = {"BM": 128, "BN": 128, "BK": depth, **options, **(wide if depth > 32 else {})}
            launch = Launch(kernel, (1,), args, meta)
            name = f"matmul {kernel.partition('.')[2]} {order} 128x128x{depth} mma{size}"
            yield Row(name, launch, c, a.float() @ right.float())
        q, k, v = torch.randn(3, 1, 128, 64).half()
        for spelling, causal in (("one_loop", True), ("two_loops", False)):
            out, meta = torch.empty_like(q), {"D": 64, "CAUSAL": causal, "BM": 128, "BN": 64, **options, **wide}
            args = (q, k, v, out, 128 * 64, 64, 128, math.log2(math.e) / 8)
            expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).float()
            yield Row(
                f"attention {spelling} mma{size}", Launch(f"attention.{spelling}", (1, 1), args, meta), out, expected
            )
    for dtype, width in ((torch.float32, 1024), (torch.float16, 4096)):
        x = torch.randn(2, width).to(dtype)
        out = torch.empty_like(x)
        launch = Launch("rows.softmax_whole", (2,), (x, out, width, width), {"BLOCK": width, "num_warps": 4})
        yield Row(f"softmax {str(dtype)[6:]} {width}", launch, out, x.float().softmax(1))


def by_tilewright(row: Row, target: str) -> tuple[Any, int]:
    """The compiled kernel, and the cycles that the simulator loses to bank conflicts."""
    with tw.target(target), counting_bank_conflicts() as conflicts:
        compiled = TILEWRIGHT.bind(row.launch)()
    torch.testing.assert_close(row.result.float(), row.expected, rtol=1e-2, atol=1e-2 * row.expected.std().item())
    return compiled, conflicts.total()


def by_triton(row: Row, target: str) -> Any:
    """Specialised as a launch would be, which lets Triton use buffer loads."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    chip = GPUTarget("hip", target, wave_size(target))
    device = SimpleNamespace(get_current_device=lambda: target, get_current_stream=lambda device: 0)
    driver.set_active(SimpleNamespace(**vars(device), get_current_target=lambda: chip))
    return TRITON._kernel(row.launch).warmup(*row.launch.args, grid=row.launch.grid, **row.launch.meta)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the target and the kernel")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave both compilers' assembly")
    arguments, failures = parser.parse_args(), 0
    print("| target | kernel | VGPRs | LDS bytes | instructions | spills | conflicts | |\n" + "|---" * 8 + "|")
    for target in TARGETS:
        for row in rows(target):
            if not re.search(arguments.pattern, f"{target} {row.name}"):
                continue
            own, conflicts = by_tilewright(row, target)
            compiled = {"tilewright": own, "triton": by_triton(row, target)}
            for name, kernel in compiled.items() if arguments.keep else ():
                (arguments.keep / f"{target} {row.name} {name}.s".replace(" ", "-")).write_text(kernel.asm["amdgcn"])
            ours, theirs = (vars(Figures.of(kernel)) for kernel in compiled.values())
            over = [name for name in ours if ours[name] > (name != "spills") * ALLOWED * theirs[name]]
            over += ["conflicts"] * (conflicts > 0 and row.name.startswith("matmul"))
            failures += bool(over)
            cells = " | ".join(f"{ours[name]} / {theirs[name]}" for name in ours)
            print(
                f"| {target} | {row.name} | {cells} | {conflicts} | {'over: ' * bool(over)}{', '.join(over)} |",
                flush=True,
            )
    print(f"\nEach cell is Tilewright / Triton. {failures} rows spill or are over {ALLOWED} times Triton's figure.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
