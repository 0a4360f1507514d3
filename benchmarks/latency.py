"""Host time per launch, and time to the first launch, beside PyTorch and Triton: `python -m benchmarks.latency`."""

from __future__ import annotations

import argparse
import cProfile
import gc
import importlib
import importlib.util
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .compilers import TILEWRIGHT, TRITON, Compiler, _load
from .processes import Child

Send = Callable[[Any], None]
SIZE, BLOCK = 128, 64
CALLS, ROUNDS = 200, 30  # few enough calls at a time that the device's queue never fills


class Workload:
    """Each method launches a small kernel. `expected` says what it leaves in `out`."""

    def __init__(self, compiler: Compiler, device: str) -> None:
        self.tw = importlib.import_module(compiler.package)
        self.rows, self.matmuls, self.attentions = (_load(n, compiler.package) for n in ("rows", "matmul", "attention"))
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        self.x, self.y, self.out = (torch.randn(SIZE, SIZE).to(device, dtype) for _ in range(3))

    def expected(self, name: str) -> torch.Tensor:
        x, y = self.x.cpu().double(), self.y.cpu().double()
        results = {"softmax": x.softmax(1), "matmul": x @ y, "attention": (x @ y.T / SIZE * 0.693147).softmax(1) @ y}
        return results.get(name, x + y)

    def check(self, name: str) -> None:
        expected = self.expected(name)
        torch.testing.assert_close(
            self.out.cpu().double(), expected, rtol=0.02, atol=0.02 * expected.abs().max().item()
        )

    def first(self) -> None:
        self.rows.add_strided_grid[(1,)](self.x, self.y, self.out, SIZE * SIZE, BLOCK=1024)

    def add(self) -> None:
        self.rows.add[(SIZE * SIZE // 1024,)](self.x, self.y, self.out, SIZE * SIZE, BLOCK=1024)

    def softmax(self) -> None:
        self.rows.softmax_whole[(SIZE,)](self.x, self.out, SIZE, SIZE, BLOCK=SIZE)

    def matmul(self) -> None:
        sizes = SIZE, SIZE, SIZE, SIZE, 1, SIZE, 1, SIZE
        self.matmuls.advanced[(1,)](self.x, self.y, self.out, *sizes, SIZE, SIZE, BLOCK, num_warps=8)

    def attention(self) -> None:
        x, y = self.x, self.y
        self.attentions.one_loop[(1, 1)](
            x, y, y, self.out, 0, SIZE, SIZE, 1 / SIZE, SIZE, False, SIZE, BLOCK, num_warps=8
        )

    def repeated(self) -> dict[str, Callable[[], None]]:
        """Loops of launches as users write them. On the CPU a launch includes its work, so there is next to none."""
        tw, add, x, y, out = self.tw, self.rows.add, self.x, self.y, self.out
        n, block = (SIZE, BLOCK) if x.is_cuda else (16, 16)
        configs = [tw.Config({"BM": block, "BN": block, "BK": depth}) for depth in (block, max(16, block // 2))]
        matmul, cdiv, count = tw.autotune(configs, key=["M", "N", "K"])(self.matmuls.advanced), tw.cdiv, 1024

        def adds() -> None:
            for _ in range(CALLS):
                add[(1,)](x, y, out, count, BLOCK=1024)

        def matmuls() -> None:
            for _ in range(CALLS):
                matmul[lambda meta: (cdiv(n, meta["BM"]) * cdiv(n, meta["BN"]),)](
                    x, y, out, n, n, n, SIZE, 1, SIZE, 1, SIZE
                )

        adds()
        torch.testing.assert_close(out.view(-1)[:count], (x + y).view(-1)[:count])
        matmuls()
        torch.testing.assert_close(out[:n, :n], x[:n, :n] @ y[:n, :n], rtol=0.02, atol=0.1)
        return {"add": adds, "autotuned matmul": matmuls}


def _synchronise(device: str) -> None:
    torch.get_device_module(device).synchronize()


def _first_launches(send: Send, compiler: Compiler, device: str, profile: bool) -> None:
    workload, seconds = Workload(compiler, device), {}
    for name in ("first", "add", "softmax", "matmul", "attention"):
        gc.collect()  # a full collection over PyTorch's objects would cost more than a warm launch
        _synchronise(device)
        launch, start = getattr(workload, name), time.perf_counter()
        cProfile.runctx("launch()", {}, {"launch": launch}, sort="cumtime") if profile else launch()
        _synchronise(device)
        seconds[name] = time.perf_counter() - start
        workload.check(name)
    send(seconds)


def _host_times(send: Send, compilers: list[Compiler], device: str) -> None:
    x, y = torch.randn(2, 1024, device=device)

    def torch_adds() -> None:
        for _ in range(CALLS):
            torch.add(x, y)

    loops: dict[str, Callable[[], None]] = {"torch.add": torch_adds}
    for compiler in compilers:
        loops |= {f"{compiler.name} {name}": loop for name, loop in Workload(compiler, device).repeated().items()}
    best = dict.fromkeys(loops, float("inf"))
    for _ in range(ROUNDS):
        for name, loop in loops.items():
            _synchronise(device)
            start = time.perf_counter()
            loop()
            best[name] = min(best[name], (time.perf_counter() - start) / CALLS)
    send(best)


def _in_child(function: Callable[..., None], *args: Any) -> Any:
    with Child(function, *args, patience=300) as child:
        return child.receive()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-triton", action="store_true")
    parser.add_argument("--profile", action="store_true", help="print where Tilewright's warm first launches go")
    parser.add_argument("--json", type=Path, help="also write the figures, in seconds, to this file")
    args = parser.parse_args()
    device = _in_child(lambda send: send("cuda" if torch.cuda.is_available() else "cpu"))
    has_triton = device == "cuda" and not args.no_triton and importlib.util.find_spec("triton")
    compilers, first = [TILEWRIGHT, TRITON] if has_triton else [TILEWRIGHT], {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TILEWRIGHT_CACHE_DIR=f"{folder}/tilewright", TRITON_CACHE_DIR=f"{folder}/triton")
        for compiler in compilers:
            for cache in ("cold", "warm"):
                profile = args.profile and (compiler, cache) == (TILEWRIGHT, "warm")
                first[f"{compiler.name} {cache}"] = _in_child(_first_launches, compiler, device, profile)
        host = _in_child(_host_times, compilers, device)

    print(f"Host time per launch on {device}".ljust(34), "microseconds", "of torch.add", sep="  ")
    for name, seconds in host.items():
        print(f"{name:34}  {1e6 * seconds:12.2f}  {seconds / host['torch.add']:12.2f}")
    print("\nMilliseconds to the first launch".ljust(35), *(f"{column:>15}" for column in first), sep="  ")
    for name in first["Tilewright cold"]:
        label = "a process's first kernel" if name == "first" else name
        print(f"{label:34}", *(f"{1e3 * column[name]:15.1f}" for column in first.values()), sep="  ")
    if args.json:
        args.json.write_text(json.dumps({"device": device, "host": host, "first": first}, indent=1))


if __name__ == "__main__":
    main()
