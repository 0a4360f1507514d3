"""Code generation: block IR to lane IR, and lane IR to LLVM for NVPTX."""

from .. import ops  # noqa: F401 (a rule may be entered only for an operation that is defined)
