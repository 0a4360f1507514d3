"""Turns a launch into a compiled kernel, and runs it."""
