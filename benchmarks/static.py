"""Compares the machine code that Tilewright and Triton make of the same kernels, for GPUs that are not there.

`make bench-static` installs Triton and runs `python -m benchmarks.static --triton FOLDER [REGEX]`. Counts are not
times: they show only that neither compiler does more work than the other. Each kernel's result is first checked in the
simulator. A row misses if it spills, if its main loop is over 1.1 times as long as Triton's, or if it is a matmul for
AMD with bank conflicts.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import tilewright as tw
from tilewright.backends import registry
from tilewright.compiler.evaluate.banks import counting_bank_conflicts

from .cases import Config, Launch
from .compilers import TILEWRIGHT, TRITON
from .field import sass
from .processes import Child, describe

TARGETS = ("sm_100", "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
ALLOWED = 1.1  # times Triton's figure
_PRODUCTS = (
    ("whole_tiles.unmasked", "nn", 32),
    ("whole_tiles.unmasked", "nn", 64),
    ("matmul.advanced", "nn", 32),
    ("matmul.advanced", "nt", 64),
    ("matmul.wrapped", "nn", 64),
)
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_STORES = {"STG", "UTMASTG"}  # a loop that has one is over tiles of the result
_ONE_WARP = ("tcgen05", "TMA")  # the others are taken to have as many warps as compute
_PATIENCE = 600  # seconds for Triton to compile one kernel


@dataclass(frozen=True)
class Row:
    name: str
    launch: Launch
    result: torch.Tensor
    expected: torch.Tensor


@dataclass(frozen=True)
class Code:
    """What either compiler made of a kernel."""

    binary: bytes
    assembly: str  # AMD's; NVIDIA's is read from the binary
    shared: int
    warps: int  # that compute


@dataclass(frozen=True)
class Figures:
    registers: int  # on AMD, vector and accumulation registers
    shared: int
    instructions: int  # in the loop with the most matrix instructions, or in the whole kernel if there is none
    spills: int  # registers


def amd_figures(code: Code) -> Figures:
    count, spills = (
        int(re.findall(rf"\.vgpr_{field}: +(\d+)", code.assembly)[0]) for field in ("count", "spill_count")
    )
    return Figures(count, code.shared, len(amd_main_loop(code.assembly)), spills)


def amd_main_loop(assembly: str) -> list[str]:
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


def nvidia_figures(code: Code) -> Figures:
    listing = sass.disassemble(code.binary, only_code=False)
    registers, frame = (
        max(int(word, 16) for word in re.findall(rf"EIATTR_{name}\b.*?\.word\s+(0x\w+)", listing, re.DOTALL))
        for name in ("REGCOUNT", "FRAME_SIZE")
    )
    return Figures(registers, code.shared, nvidia_iteration(listing, code.warps), frame // 4)


def nvidia_iteration(listing: str, warps: int) -> int:
    """The instructions that all warps issue in one iteration, divided by the `warps` that compute.

    A warp-specialised kernel has a main loop for each role: the shortest of those with the most matrix instructions.
    NOPs are left out, since ptxas pads with them while the tensor cores are busy."""
    opcodes, spans = sass.opcodes_and_loops(listing)
    names = [opcode.partition(".")[0] for opcode in opcodes]
    by_role = defaultdict(list)
    for first, end in spans:
        inner = [
            range(start, stop) for start, stop in spans if first <= start and stop <= end and stop - start < end - first
        ]
        is_outer = any(_role({names[n] for n in loop}) for loop in inner)
        # Any other inner loop is for tiles that TMA cannot move, and does not run here.
        body = [names[n] for n in range(first, end) if names[n] != "NOP" and not any(n in loop for loop in inner)]
        if not is_outer and not _STORES.intersection(body) and (role := _role(set(body))):
            by_role[role].append(body)
    main = {
        role: min(bodies, key=lambda body: (-sum("MMA" in name for name in body), len(body)))
        for role, bodies in by_role.items()
    }
    return round(sum(len(body) / (warps if role in _ONE_WARP else 1) for role, body in main.items()))


def _role(names: set[str]) -> str | None:
    multiplies, copies = any("MMA" in name for name in names), "LDGSTS" in names
    if names & {"HMMA", "QMMA", "OMMA", "LDTM", "STTM"} or multiplies and copies:
        return "compute"
    return "tcgen05" if multiplies else "copies" if copies else "TMA" if "UTMALDG" in names else None


def wave_size(target: str) -> int:
    return registry.by_name(target)[1].subgroup_size


def _products(options: Config, wide: Config, label: str) -> Iterator[Row]:
    a, b = torch.randn(2, 128, 128).half()
    for kernel, order, depth in _PRODUCTS:
        c, right = torch.empty_like(a), b.T if order == "nt" else b
        args = (a, right, c, 128, 128, 128, *a.stride(), *right.stride(), 128)
        meta = {"BM": 128, "BN": 128, "BK": depth, **options, **(wide if depth > 32 else {})}
        name = f"matmul {kernel.partition('.')[2]} {order} 128x128x{depth}{label}"
        yield Row(name, Launch(kernel, (1,), args, meta), c, a.float() @ right.float())
    c, tokens, experts = torch.empty_like(a), torch.randperm(128).int(), torch.zeros(1, dtype=torch.int32)
    args = (a, b, c, tokens, experts, 128, 128, 128, 128, 128, 128 * 128, 128, 128)
    launch = Launch("matmul.gathered", (1,), args, {"BM": 128, "BN": 128, "BK": 64, **options, **wide})
    yield Row(f"gathered 128x128x64{label}", launch, c, a.float() @ b.float().T)


def _attention(options: Config, label: str) -> Iterator[Row]:
    q, k, v = torch.randn(3, 1, 128, 64).half()
    for spelling, causal in (("one_loop", True), ("two_loops", False)):
        out, meta = torch.empty_like(q), {"D": 64, "CAUSAL": causal, "BM": 128, "BN": 64, **options}
        args = (q, k, v, out, 128 * 64, 64, 128, math.log2(math.e) / 8)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).float()
        yield Row(f"attention {spelling}{label}", Launch(f"attention.{spelling}", (1, 1), args, meta), out, expected)


def _block_scaled(options: Config, label: str) -> Iterator[Row]:
    def operand(format: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Its bits, its scales, and the numbers that they stand for."""
        codes, scales = torch.randint(16, (128, 512)), torch.randint(124, 128, (128, 16), dtype=torch.uint8)
        pairs = (codes[:, 0::2] | codes[:, 1::2] << 4).byte()
        bits = pairs if format == "e2m1" else _E2M1[codes].to(torch.float8_e4m3fn)
        return bits, scales, _E2M1[codes] * torch.exp2(scales - 127.0).repeat_interleave(32, 1)

    for left, right in (("e4m3", "e4m3"), ("e2m1", "e2m1")):
        (a, a_scales, x), (b, b_scales, y), c = operand(left), operand(right), torch.empty(128, 128).half()
        args = (a, a_scales, b, b_scales, c, 512, a.stride(0), b.stride(0), 16, 128, left, right)
        launch = Launch("whole_tiles.block_scaled", (1, 1), args, {"BM": 128, "BN": 128, "BK": 128, **options})
        yield Row(f"block-scaled {left} 128x128x128{label}", launch, c, x @ y.T)


def rows(target: str) -> Iterator[Row]:
    torch.manual_seed(0)
    wide = {"num_warps": 256 // wave_size(target)}  # with fewer threads, both compilers spill on the larger tiles
    if target.startswith("sm_"):
        variants = {"": {"num_warps": 4, "num_stages": 3}}
        wide = {}
    else:
        sizes = (16, 32) if target.startswith("gfx9") else (16,)
        variants = {f" mma{size}": {"num_warps": 4, "num_stages": 2, "matrix_instr_nonkdim": size} for size in sizes}
    for label, options in variants.items():
        yield from _products(options, wide, label)
        yield from _attention(options | wide, label)
        if target in ("sm_100", "sm_120", "gfx942", "gfx950"):
            yield from _block_scaled(options, label)
    if target == "gfx950":
        options = {"num_warps": 8, "num_stages": 3, "matrix_instr_nonkdim": 16}
        yield from itertools.islice(_products(options, {}, " ping-pong"), 1, 2)
    for dtype, width in () if target.startswith("sm_") else ((torch.float32, 1024), (torch.float16, 4096)):
        x = torch.randn(2, width).to(dtype)
        out = torch.empty_like(x)
        launch = Launch("rows.softmax_whole", (2,), (x, out, width, width), {"BLOCK": width, "num_warps": 4})
        yield Row(f"softmax {str(dtype)[6:]} {width}", launch, out, x.float().softmax(1))


def by_tilewright(row: Row, target: str) -> tuple[Code, int]:
    """The compiled kernel, and the cycles that the simulator loses to bank conflicts."""
    with tw.target(target), counting_bank_conflicts() as conflicts:
        compiled = TILEWRIGHT.bind(row.launch)()
    torch.testing.assert_close(row.result.float(), row.expected, rtol=1e-2, atol=1e-2 * row.expected.std().item())
    assembly, warps = compiled.asm.get("amdgcn", ""), compiled.metadata.num_warps
    return Code(compiled.binary, assembly, compiled.metadata.shared, warps), conflicts.total()


def by_triton(row: Row, target: str) -> Code:
    """Specialised as a launch would be, which lets Triton use buffer loads."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    is_nvidia = target.startswith("sm_")
    chip = GPUTarget("cuda", int(target[3:]), 32) if is_nvidia else GPUTarget("hip", target, wave_size(target))
    device = SimpleNamespace(get_current_device=lambda: target, get_current_stream=lambda device: 0)
    driver.set_active(SimpleNamespace(**vars(device), get_current_target=lambda: chip))
    compiled = TRITON._kernel(row.launch).warmup(*row.launch.args, grid=row.launch.grid, **row.launch.meta)
    return Code(compiled.kernel, compiled.asm.get("amdgcn", ""), compiled.metadata.shared, compiled.metadata.num_warps)


def _compile_with_triton(send: Callable[[Any], None], folder: Path | None, chosen: list[tuple[str, Row]]) -> None:
    """In a child, so that its LLVM and ours never share a process."""
    if folder:
        sys.path.insert(0, str(folder))
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as ours, and as its own default until 3.9
    for target, row in chosen:
        try:
            send(by_triton(row, target))
        except Exception as error:
            send(describe(error).splitlines()[0])


def main(targets: Sequence[str] = TARGETS) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the target and the kernel")
    parser.add_argument("--triton", type=Path, help="the folder that Triton is installed in, if it is not on the path")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave both compilers' assembly")
    arguments, misses = parser.parse_args(), 0
    if arguments.triton:
        os.environ["PATH"] += os.pathsep + str(arguments.triton / "triton/backends/nvidia/bin")  # for nvdisasm
    chosen = [(target, row) for target in targets for row in rows(target)]
    chosen = [(target, row) for target, row in chosen if re.search(arguments.pattern, f"{target} {row.name}")]
    if not chosen:
        parser.error(f"no row matches {arguments.pattern!r}")
    print("| target | kernel | registers | shared bytes | instructions | spills | conflicts | |\n" + "|---" * 8 + "|")
    with Child(_compile_with_triton, arguments.triton, chosen, patience=_PATIENCE) as triton:
        for target, row in chosen:
            (own, conflicts), other = by_tilewright(row, target), triton.receive()
            if isinstance(other, str):
                misses += 1
                print(f"| {target} | {row.name} | | | | | | Triton failed: {other} |")
                continue
            for name, code in {"tilewright": own, "triton": other}.items() if arguments.keep else ():
                text = code.assembly or sass.disassemble(code.binary)
                (arguments.keep / f"{target} {row.name} {name}.s".replace(" ", "-")).write_text(text)
            ours, theirs = (amd_figures(code) if code.assembly else nvidia_figures(code) for code in (own, other))
            faults = {
                "instructions": ours.instructions > ALLOWED * theirs.instructions,
                "spills": ours.spills > 0,
                "conflicts": conflicts > 0 and target.startswith("gfx") and row.name.startswith("matmul"),
            }
            over = ", ".join(name for name, holds in faults.items() if holds)
            misses += bool(over)
            cells = " | ".join(f"{one} / {two}" for one, two in zip(vars(ours).values(), vars(theirs).values()))
            print(f"| {target} | {row.name} | {cells} | {conflicts} | {'misses: ' * bool(over)}{over} |", flush=True)
    print(f"\nEach cell is Tilewright / Triton. {misses} of {len(chosen)} rows miss.")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
