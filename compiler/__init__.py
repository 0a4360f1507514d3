"""The vendor-free compiler: source to block IR, block IR to lane IR, lane IR to LLVM."""
