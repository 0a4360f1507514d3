"""Code generation: block IR to lane IR, lane IR to LLVM for AMDGPU, and LLVM's object to a code object."""
