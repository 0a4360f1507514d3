"""Slow kernels with one fault each, and what they become when the first finding of `explain` is followed."""
