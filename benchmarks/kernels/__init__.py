"""Kernels as people write them. The same text runs under Tilewright and under Triton: see `benchmarks.compilers`."""
