"""Rewrites that give elementwise kernels less to compute."""
