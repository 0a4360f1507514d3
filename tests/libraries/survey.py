"""Loads, under the alias, every module of a package that defines a kernel, and reports what went wrong as JSON.

    python tests/libraries/survey.py vllm

Serving engines import CUDA extensions and dozens of other packages, which are not installed here. Where that stops a
module, its statements are run one at a time, so that each of its Triton imports and kernel definitions is still tried.
"""

import ast
import importlib
import importlib.util
import json
import re
import sys
import traceback
from pathlib import Path

import tilewright as tw

DEFINES_A_KERNEL = re.compile(r"^\s*@(triton|gluon)\.jit", re.MULTILINE)
OURS = Path(tw.__file__).parent


def is_tritons_fault(error):
    """Whether the alias lacks a name, or Tilewright itself raised the error."""
    if isinstance(error, ImportError):
        return (error.name or "").partition(".")[0] in ("triton", "tilewright")
    if isinstance(error, AttributeError):
        owner = error.obj
        home = owner.__name__ if isinstance(owner, type(sys)) else type(owner).__module__
        if home.partition(".")[0] in ("triton", "tilewright"):
            return True
    return Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(OURS)


def run_by_statement(name, path):
    """The module's variables, and the errors of the statements that failed."""
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    sys.modules[name], errors, flags = module, [], 0
    for statement in ast.parse(path.read_text("utf-8")).body:
        code = compile(ast.Module([statement], []), path, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & importlib.import_module("__future__").annotations.compiler_flag
        try:
            exec(code, vars(module))
        except Exception as error:
            errors.append(error)
    del sys.modules[name]
    return vars(module), errors


def survey(package):
    root = Path(importlib.util.find_spec(package).origin).parent
    report = {"imported": 0, "by statement": 0, "kernels": 0, "without a kernel": [], "faults": {}}
    for path in sorted(root.rglob("*.py")):
        if not DEFINES_A_KERNEL.search(path.read_text("utf-8")):
            continue
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        try:
            names, errors = vars(importlib.import_module(name)), []
        except Exception as error:
            names, errors = run_by_statement(name, path)
            errors.append(error)
        kernels = sum(isinstance(x, tw.KernelInterface) and x.jit_function.file == str(path) for x in names.values())
        report["by statement" if errors else "imported"] += 1
        report["kernels"] += kernels
        if errors and not kernels:
            report["without a kernel"].append(f"{name}: {errors[0]}")
        if faults := [str(error) for error in errors if is_tritons_fault(error)]:
            report["faults"][name] = faults[0]
    return report


if __name__ == "__main__":
    tw.alias_triton()
    print(json.dumps(survey(sys.argv[1])))
