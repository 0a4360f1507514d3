"""What the tests of passes on a few lines of IR share: a way to spell square tiles, an outline of the result, and a
way to run it."""

import re
import textwrap

import numpy as np

from tilewright.compiler.evaluate.interpreter import interpret
from tilewright.compiler.evaluate.memory import Buffer, Memory
from tilewright.compiler.evaluate.simulator import Machine, Simulator
from tilewright.compiler.ir import verify
from tilewright.compiler.lane_program import LaneProgram
from tilewright.compiler.parser import parse

_HEAD = """
kernel k(%a: pointer<fp16> {divisor=16}, %b: pointer<fp16> {divisor=16}, %c: pointer<fp32> {divisor=16}, %n: int32):
  %zero: int32 = constant value=0
  %size: int32 = constant value=4096
  %line = arange size=64
  %down = reshape %line, shape=(64, 1)
  %across = reshape %line, shape=(1, 64)
  %rows = broadcast %down, shape=(64, 64)
  %columns = broadcast %across, shape=(64, 64)
  %pitch: int32[64, 64] = constant value=64
  %starts = mul %rows, %pitch
  %offsets = add %starts, %columns
  %all: int1[64, 64] = constant value=True
  %none: fp16[64, 64] = constant value=0.0
  %zeros: fp32[64, 64] = constant value=0.0
"""
_POINTERS = r"""\1\2.step = mul \4, %size
\1\2.start = offset \3, \2.step
\1\2.spread = broadcast \2.start, shape=(64, 64)
\1\2 = offset \2.spread, %offsets"""

PRODUCT = """
    %sum = for %n, %zeros
      region(%i: int32, %total: fp32[64, 64]):
        %left = tile %a, %i
        %right = tile %b, %i
        %more = dot %left, %right, %total, precision='ieee'
        yield %more
    %out = pointers %c, %zero
    store %out, %all, %sum
"""
ATTENTION = """
    %queries = tile %a, %zero
    %sum = for %n, %zeros
      region(%i: int32, %total: fp32[64, 64]):
        %keys = tile %a, %i
        %scores = dot %queries, %keys, %zeros, precision='ieee'
        %weights = exp2 %scores
        %rounded = cast %weights, to=fp16
        %values = tile %b, %i
        %more = dot %rounded, %values, %total, precision='ieee'
        yield %more
    %out = pointers %c, %zero
    store %out, %all, %sum
"""


def edited(text, *changes):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return text


def on_squares(body, *changes):
    """A kernel on 64 x 64 tiles, which lie one after another in its arguments. `%p = pointers %a, %i` stands for the
    addresses of number i, and `%x = tile %a, %i` for loading it. `changes` edit the text once that is spelt out."""
    body = textwrap.indent(textwrap.dedent(body), "  ")
    body = re.sub(r"( +)(%\w+) = tile (.*)", r"\1\2.at = pointers \3\n\1\2 = load \2.at, %all, %none", body)
    return verified(edited(_HEAD + re.sub(r"( +)(%[\w.]+) = pointers (%\w+), (%\w+)", _POINTERS, body), *changes))


def verified(text):
    verify(function := parse(text))
    return function


def outline(function, names):
    """The operations whose names match a pattern, in order, with the control flow around them in brackets."""

    def of(block):
        words = []
        for op in block.ops:
            inner = [of(region) for region in op.regions]
            if any(inner):
                words.append(f"{op.name}({' | '.join(inner).removesuffix(' | ')})")
            elif re.fullmatch(names, op.name):
                words.append(op.name)
        return " ".join(words)

    verify(function)
    return of(function.body)


def named(function, name):
    return [op for op in function.body.walk() if op.name == name]


def computed(code, *arguments, simulator=Simulator):
    """What one workgroup leaves in its first argument. The code is block IR or a `LaneProgram`, and gets copies of
    the arrays, outside which any access is an error."""
    arguments = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
    memory = Memory(
        Buffer("array", each.ctypes.data, each.nbytes) for each in arguments if isinstance(each, np.ndarray)
    )
    numbers = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    with np.errstate(all="ignore"):
        if isinstance(code, LaneProgram):
            Machine(code, (1, 1, 1), numbers, memory).run(simulator)
        else:
            interpret(code, (1, 1, 1), numbers, memory)
    return arguments[0].tolist()
