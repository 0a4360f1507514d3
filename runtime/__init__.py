"""Turns a launch into a compiled kernel, and runs it."""

# ruff: noqa: F401

from . import cache, driver, errors, hooks
from .autotuner import Autotuner, Config, Heuristics, autotune, heuristics
from .errors import InterpreterError, OutOfResources
from .jit import JITFunction, KernelInterface, MockTensor, TensorWrapper, reinterpret
from .pytorch import custom_operators, graph_operator

custom_operators.extend_wrap_triton()
