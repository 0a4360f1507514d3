"""Code generation: one program as loops over vectors, in LLVM text."""
