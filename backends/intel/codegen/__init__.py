"""Code generation: block IR to lane IR, lane IR to LLVM, and LLVM to SPIR-V."""
