"""LLVM IR as text, and llvmlite to turn it into machine code."""
