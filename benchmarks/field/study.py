"""Compiles launches that the benchmark recorded, with no card, and shows their code beside Triton's.

    python -m benchmarks.field.study RESULTS CASE_REGEX [KERNEL_REGEX] [--dump FOLDER] [--set num_warps=8]

It needs the libraries on PYTHONPATH, as the benchmark does, and nvdisasm.
"""

from __future__ import annotations

import argparse
import ast
import inspect
import re
import time
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tilewright as tw

from . import inductor, launches, results, sass
from .libraries import LIBRARIES
from .session import TILEWRIGHT, Session


def _kernel(recorded: Mapping[str, Any], session: Session) -> Any:
    if "source" in recorded:
        return inductor.load_kernel(recorded["name"], recorded["source"])
    LIBRARIES[recorded["module"].partition(".")[0]].load(recorded["module"])
    return session.kernels[f"{recorded['module']}.{recorded['name']}"]


def _brief(value: Any) -> str:
    if isinstance(value, dict) and "tensor" in value:
        return f"{value['tensor']}{value['view'][1]}".replace(" ", "")
    return str(value)


def _show_ours(recorded: Mapping[str, Any], session: Session, options: argparse.Namespace) -> dict[str, str]:
    """Gives the listings, by the ends of their files' names."""
    kernel = _kernel(recorded, session)
    given = recorded["arguments"] | recorded["options"] | dict(options.set)
    print(f"{inspect.getsourcefile(kernel.fn)}:{kernel.fn.__code__.co_firstlineno}, grid {recorded['grid']}")
    print(*(f"{name}={_brief(value)}" for name, value in given.items()))
    start = time.process_time()
    with tw.target("sm_90a"):
        compiled = kernel.compile(**launches.arguments(recorded, session.kernels) | dict(options.set))
    figures = f"{compiled.n_regs} registers, {compiled.n_spills} spills, {compiled.metadata.shared} B shared"
    print(f"-- Tilewright: {figures}, {compiled.metadata.threads} threads, {time.process_time() - start:.1f} s")
    listing = sass.disassemble(compiled.binary)
    remarks = (f"{r.location.line if r.location else '':>5} {r.topic}: {r.text}" for r in compiled.remarks)
    print(*dict.fromkeys(remarks), *sass.loops(listing), sep="\n")
    return {**compiled.asm, "sass": listing, "py": recorded.get("source") or inspect.getsource(kernel.fn)}


def _show_theirs(theirs: results.Measurement, name: str, number: int) -> dict[str, str]:
    if not (cubin := theirs.cubins.get(f"{name}.{number}")):
        return {}
    found = [launch for launch in theirs.launches if launch["name"] == name][number]
    figures = f"{found['registers']} registers, {found['spills']} spills, {found['shared']} B shared"
    listing = sass.disassemble(cubin)
    print(f"-- Triton: {figures}, {found['options']}", *sass.loops(listing), sep="\n")
    return {"triton.sass": listing}


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, ast.literal_eval(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases")
    parser.add_argument("kernels", nargs="?", help="without it, the cases' kernels are only listed")
    parser.add_argument("--dump", type=Path, help="a folder for the source, each stage, and both compilers' SASS")
    parser.add_argument("--set", type=_setting, action="append", default=[], help="change an argument or an option")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    session = Session(TILEWRIGHT)
    for case, row in results.read(options.results).items():
        seen: Counter[str] = Counter()
        for recorded in row.tilewright.launches if re.search(options.cases, case) else ():
            name, number = recorded["name"], seen[recorded["name"]]
            seen[name] += 1
            if not re.search(options.kernels or "", name):
                continue
            theirs, ours = row.triton and row.triton.micros.get(name), row.tilewright.micros.get(name)
            times = f": Triton {theirs} us, Tilewright {ours} us, {theirs / ours:.2f}" if theirs and ours else ""
            print(f"== {case}: {name}{times}")
            if options.kernels is None:
                continue
            listings = _show_ours(recorded, session, options)
            listings |= _show_theirs(row.triton, name, number) if row.triton else {}
            for ending, text in listings.items() if options.dump else ():
                options.dump.mkdir(parents=True, exist_ok=True)
                (options.dump / f"{name[:100]}.{number}.{ending}").write_text(text)


if __name__ == "__main__":
    main()
