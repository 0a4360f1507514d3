"""Tilewright against Triton and the vendor's libraries on an NVIDIA GPU: `python -m benchmarks.gpu --help`."""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tilewright.backends import registry
from tilewright.runtime.targets import chosen_target

from .cases import Inputs, Row, attention, matmul, memory, serving
from .compilers import TILEWRIGHT, TRITON, Compiler, Machine, precompile
from .harness import DeviceLost, Result, Trial, measure
from .processes import Child, describe

Send = Callable[[Any], None]
UNITS = {"GB/s": 1e9, "TFLOP/s": 1e12}
VERDICTS = {True: "met", False: "MISSED", None: "-"}


def _find_machine(send: Send) -> None:
    if torch.cuda.is_available():
        card, (_, target) = torch.cuda.get_device_properties(0), registry.by_device(torch.device("cuda", 0))
        name = chosen_target() or target.name
        send(Machine(card.name, "cuda", name, card.multi_processor_count, 10 * card.major + card.minor))
    else:
        send(Machine("no GPU", "cpu", chosen_target() or "cpu", 2, 90))


def _compile_all(send: Send, rows: Sequence[Row], compilers: Sequence[Compiler], machine: Machine, wait: float) -> None:
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    registry.by_name(machine.target)
    cases = [(row, row.build(Inputs("cpu", machine.multiprocessors, blank=True))) for row in rows]
    launches = [launch for row, case in cases for config in row.configs for launch in case.launches(config)]
    send(precompile([(compiler, launch) for launch in launches for compiler in compilers], machine, wait))


def _measure_all(
    send: Send, rows: Sequence[Row], compilers: Sequence[Compiler], machine: Machine, failures: dict[Hashable, str]
) -> None:
    for row in rows:
        torch.manual_seed(0)
        try:
            case = row.build(Inputs(machine.device, machine.multiprocessors))
            send(measure(row, case, compilers, failures, send))
        except DeviceLost as error:
            return send(error)
        except Exception as error:
            send(Result(trials=[Trial("the row", "", note=describe(error))]))


def _results(
    rows: list[Row], compilers: Sequence[Compiler], machine: Machine, failures: dict[Hashable, str], args: Any
) -> Iterator[tuple[Row, Result]]:
    """When a contender takes the process or the device with it, a new process goes on without that contender."""
    rows, deadline, losses = list(rows), time.monotonic() + args.seconds, Counter()
    while rows and time.monotonic() < deadline:
        with Child(_measure_all, rows, compilers, machine, failures, patience=args.patience) as child:
            running = None
            try:
                while rows and time.monotonic() < deadline:
                    message = child.receive()
                    if isinstance(message, DeviceLost):
                        raise message
                    running = None if isinstance(message, Result) else message
                    if running is None:
                        yield rows.pop(0), message
            except (ChildProcessError, DeviceLost) as error:
                if running is None:
                    yield rows.pop(0), Result(trials=[Trial("the row", "", note=str(error))])
                else:
                    failures[running] = f"{error} (in {rows[0].name})"
                    losses[running[:2]] += 1
                    if losses[running[:2]] == 2:  # a new process takes seconds, so give up on this kernel
                        failures[running[:2]] = "not tried, after two faults in this kernel"
    if rows:
        print(f"out of time: {len(rows)} rows were not run")


def _speed(row: Row, result: Result, trial: Trial) -> float:
    return result.work / trial.seconds / UNITS[row.unit] if trial.seconds else 0.0


def _print_row(row: Row, result: Result, verbose: bool, shown: set[str]) -> None:
    ratios, ours = result.ratios(), result.best.get("Tilewright")
    mine = f"{_speed(row, result, ours):5.0f} {row.unit:7} {ours.config:16}" if ours else "FAILED".ljust(30)
    peers = [
        f"{name} {_speed(row, result, trial):.0f}" + (f" ={ratios[name]:.2f}" if ours else "")
        for name, trial in result.best.items()
        if trial is not ours
    ]
    print(f"{row.name:40}{mine} {'  '.join(peers)}  [{row.goal}] {VERDICTS[bool(ours) and row.goal.met(ratios)]}")
    for trial in result.trials:
        if not trial.seconds:
            # Long reasons recur from row to row, so each is given in full once.
            note = trial.note.splitlines()[0][:60] if trial.note in shown else trial.note[:600]
            if verbose or trial.note not in shown or trial.contender not in result.best:
                print(f"  ! {trial.contender} {trial.config}: {note}")
            shown.add(trial.note)
        elif verbose and trial.config:
            speed = f"{trial.seconds * 1e6:.1f} us {_speed(row, result, trial):.0f}"
            print(f"    {trial.contender} {trial.config}: {speed} {trial.note}")


def _summary(done: Sequence[tuple[Row, Result]]) -> dict[str, dict[str, float]]:
    """For each group, the geometric mean of the ratios to each peer."""
    ratios: dict[str, dict[str, list[float]]] = {}
    for row, result in done:
        for peer, ratio in result.ratios().items():
            ratios.setdefault(row.group, {}).setdefault(peer, []).append(ratio)
    return {group: {peer: statistics.geometric_mean(r) for peer, r in peers.items()} for group, peers in ratios.items()}


def _record(row: Row, result: Result) -> dict[str, Any]:
    return {
        **{"name": row.name, "group": row.group, "unit": row.unit, "goal": str(row.goal)},
        "met": "Tilewright" in result.best and row.goal.met(result.ratios()),
        "speeds": {name: _speed(row, result, trial) for name, trial in result.best.items()},
        "configs": {name: trial.config for name, trial in result.best.items() if trial.config},
        "trials": [asdict(trial) for trial in result.trials],
    }


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("rows", nargs="?", default="", help="a regular expression that selects rows by name")
    parser.add_argument("--list", action="store_true", help="print the rows' names and goals")
    parser.add_argument("--no-triton", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show every configuration")
    parser.add_argument("--json", type=Path, help="write the results here, for benchmarks.chart")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, which check the results without a GPU")
    parser.add_argument("--compile-only", action="store_true", help="needs no GPU: set TILEWRIGHT_TARGET=sm_90a")
    parser.add_argument("--seconds", type=float, default=100, help="stop measuring after this long")
    parser.add_argument("--patience", type=float, default=30, help="seconds for one compilation or one contender")
    return parser.parse_args()


def main() -> int:
    """The status is 1 if a kernel of Tilewright's was wrong or a row has no result. A missed goal is only printed."""
    args, began = _arguments(), time.monotonic()
    sys.stdout.reconfigure(line_buffering=True)
    tables = memory, matmul, attention, serving
    rows = [row for table in tables for row in table.rows(args.tiny)]
    rows = [row for row in rows if re.search(args.rows, row.name)]
    if args.list or not rows:
        print("\n".join(f"{row.name:42}{row.goal}" for row in rows) or "no row matches: see --list")
        return int(not rows)
    with Child(_find_machine, patience=120) as child:
        machine = child.receive()
    if machine.device != "cuda" and not (args.tiny or args.compile_only):
        sys.exit("this table needs an NVIDIA GPU; --tiny checks its kernels without one")
    with_triton = not args.no_triton and (machine.device == "cuda" or args.compile_only)
    compilers = [TILEWRIGHT, TRITON] if with_triton else [TILEWRIGHT]
    versions = {"torch": str(torch.__version__)}
    if with_triton:
        import triton.runtime.cache

        versions["triton"] = triton.__version__
        triton.runtime.cache.triton_key()  # a slow hash of all Triton, which every child then inherits
    with Child(_compile_all, rows, compilers, machine, args.patience, patience=3600) as child:
        failures = child.receive()
    print(f"{machine.name}, {machine.target}, {versions}; compiled in {time.monotonic() - began:.0f} s")
    if args.compile_only:
        for key, reason in failures.items():
            print(*key[:3], reason)
        return int(bool(failures))

    done, shown = [], set()
    print("Each peer has its speed, then =Tilewright's speed over it. The goal is in brackets.")
    for row, result in _results(rows, compilers, machine, failures, args):
        _print_row(row, result, args.verbose, shown)
        done.append((row, result))
        if args.json:
            report = {"device": machine.name, "versions": versions, "means": _summary(done)}
            args.json.write_text(json.dumps({**report, "rows": [_record(*pair) for pair in done]}, indent=1))
    for group, means in _summary(done).items():
        goal = matmul.PLAIN_MEAN
        verdict = f"  [{goal}] {VERDICTS[goal.met(means)]}" if group == "matmul" else ""
        print(f"geometric mean, {group}: " + "  ".join(f"{peer} ={mean:.2f}" for peer, mean in means.items()) + verdict)
    print(f"{time.monotonic() - began:.0f} s in all")
    wrong = any("WRONG" in t.note and t.contender == "Tilewright" for _, result in done for t in result.trials)
    return int(wrong or len(done) < len(rows) or any("Tilewright" not in result.best for _, result in done))


if __name__ == "__main__":
    sys.exit(main())
