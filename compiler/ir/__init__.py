"""The IR. Importing this package defines the operations of both dialects."""

# ruff: noqa: F401

from . import effects, elementwise, lanes, planned, tiles, types
from .builder import Builder
from .core import Block, Effect, Function, Op, Parameter, Stage, Value, declared_types, define
from .errors import CompilationError, ExecutionError, InvalidIR, Location, OutOfResources
from .printer import to_text
from .remarks import Remark
from .rewriter import Rewriter
from .schema import optional, takes
from .stages import legalise
from .target import Options, Target, Words
from .verifier import compiler_pass, verify, verify_structure
