"""The cases, a module for each library.

A module's `CASES` maps a name to a function that imports the library, makes the inputs, and returns a call with no
arguments. That call's result, a tensor or a sequence of them, must agree between the compilers. Its `load` imports
one of the library's modules, and `FILES` has patterns for the files that the cases need.
"""

from . import fla, mamba, torchao, vllm

LIBRARIES = {"vllm": vllm, "fla": fla, "mamba_ssm": mamba, "torchao": torchao}  # by the name of the package
CASES = {name: build for library in LIBRARIES.values() for name, build in library.CASES.items()}
