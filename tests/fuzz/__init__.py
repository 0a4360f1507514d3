"""A seeded generator of random well-typed kernels, and the means to hold every target against the interpreter."""
