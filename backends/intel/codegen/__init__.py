"""Code generation: block IR to lane IR, lane IR to LLVM, and LLVM to SPIR-V."""

from .. import ops  # noqa: F401 (a rule may be entered only for an operation that is defined)
