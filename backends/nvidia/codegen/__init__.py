"""Code generation: block IR to lane IR, lane IR to LLVM for NVPTX, and PTX to a cubin."""
