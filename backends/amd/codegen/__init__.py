"""Code generation: block IR to lane IR, lane IR to LLVM for AMDGPU, and LLVM's object to a code object."""

from .. import ops  # noqa: F401 (a rule may be entered only for an operation that is defined)
