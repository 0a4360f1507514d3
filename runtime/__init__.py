"""Turns a launch into a compiled kernel, and runs it."""

from . import cache as cache
from . import driver as driver
from . import errors as errors
from . import hooks as hooks
from .autotuner import Autotuner as Autotuner
from .autotuner import Config as Config
from .autotuner import Heuristics as Heuristics
from .autotuner import autotune as autotune
from .autotuner import heuristics as heuristics
from .errors import InterpreterError as InterpreterError
from .errors import OutOfResources as OutOfResources
from .jit import JITFunction as JITFunction
from .jit import KernelInterface as KernelInterface
from .jit import MockTensor as MockTensor
from .jit import TensorWrapper as TensorWrapper
from .jit import reinterpret as reinterpret
from .pytorch import custom_operators as custom_operators
from .pytorch import graph_operator as graph_operator

custom_operators.extend_wrap_triton()
