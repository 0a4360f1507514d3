"""Random index arithmetic as block IR, and the value that the interpreter gives every step of it."""

import random

import numpy as np

from tilewright.compiler.evaluate.interpreter import Interpreter
from tilewright.compiler.evaluate.memory import Memory
from tilewright.compiler.ir import Builder, Function, Parameter, Value
from tilewright.compiler.ir import types as t

SHAPE = (8, 16)
PARAMETERS = [
    Parameter("pointer", t.PointerType(t.float32), 16),
    *(Parameter(f"n{divisor}_{sign}", t.int32, divisor, sign) for divisor in (1, 16) for sign in (False, True)),
]
HUGE = (2**31 - 16, -(2**31), 2**30, 2**28, -1640531535)
AFFINE = ("add", "add", "sub", "scale", "shl", "wide", "rem", "min", "max", "select", "turn")
ANY = (*AFFINE, "quot", "shr", "and", "or", "xor", "narrow", "reshape", "loop", "branch")


class Indices(Builder):
    def __init__(self, seed, steps=ANY):
        super().__init__()
        self.random, self.steps = random.Random(seed), steps
        self.block.args = [Value(parameter.type) for parameter in PARAMETERS]
        self.function = Function("indices", PARAMETERS, self.block)
        self.pointer, *self.numbers = self.block.args

    def scalar(self):
        return self.random.choice(
            [*self.numbers, *map(self.constant, self.random.sample((-16, -3, 1, 2, 7, 8, 16, 24), 3))]
            + [self.constant(self.random.choice(HUGE))] * (self.random.random() < 0.3)
        )

    def tile(self, depth):
        """Never a scalar."""
        choice = self.random.choice
        if depth == 0:
            return choice([self.indices(SHAPE, 0), *[self.indices(SHAPE, 1)] * 2, self.broadcast(self.scalar(), SHAPE)])
        step, x = choice(self.steps), self.tile(depth - 1)
        if step in ("add", "sub", "min", "max", "and", "or", "xor"):
            return self.apply(step, *self.random.sample([x, choice([self.scalar(), self.tile(depth // 2)])], 2))
        if step in ("scale", "rem", "quot"):
            return self.apply("mul" if step == "scale" else step, x, self.scalar())
        if step in ("shl", "shr"):
            return self.apply(step, x, choice((0, 1, 3)))
        if step in ("wide", "narrow"):
            dtype = t.int64 if step == "wide" else choice((t.int8, t.uint8, t.int16, t.uint32, t.uint64))
            name = choice(
                ("add", "sub", "mul", "rem", "max") if step == "wide" else ("add", "sub", "mul", "rem", "quot", "max")
            )
            return self.cast(self.apply(name, self.cast(x, dtype), self.cast(self.scalar(), dtype)), t.int32)
        if step == "select":
            return self.select(self.mask(depth // 2), x, self.tile(depth // 2))
        if step == "turn":
            return self.op("permute", self.add(self.op("permute", x, order=(1, 0)), self.scalar()), order=(1, 0))
        if step == "reshape":
            other = self.reshape(x, choice(((128,), (32, 4), (2, 64), (8, 1, 16), (128, 1))))
            return self.reshape(self.add(other, self.scalar()), SHAPE)
        if step == "branch":
            return self.branch(self.lt(self.scalar(), self.scalar()), lambda: [x], lambda: [self.tile(depth - 1)])[0]
        iterations, name = self.and_(self.scalar(), 3), choice(("add", "sub", "mul"))
        return self.loop(iterations, [x], lambda _, carried: [self.apply(name, carried, self.scalar())])[0]

    def mask(self, depth):
        kind = self.random.choice(("lt", "lt", "le", "and", "line", "uniform"))
        if kind == "and":
            return self.and_(self.mask(depth), self.mask(depth // 2))
        if kind == "uniform":
            return self.broadcast(self.lt(self.scalar(), self.scalar()), SHAPE)
        if kind == "line":
            axis, start = self.random.randrange(2), self.scalar()
            line = self.apply(
                self.random.choice(("lt", "le")), self.add(self.op("arange", size=SHAPE[axis]), start), self.scalar()
            )
            return self.broadcast(self.reshape(line, (SHAPE[0], 1) if axis == 0 else (1, SHAPE[1])), SHAPE)
        bound = self.random.choice([self.scalar(), self.scalar(), self.tile(depth // 2)])
        sides = self.random.sample([self.tile(depth), bound], 2)
        return self.apply(kind, *(self.cast(side, t.int64) for side in sides) if self.random.random() < 0.2 else sides)

    def arguments(self):
        """They keep their parameters' promises, and none is zero, since any may be a divisor."""
        numbers = [self.random.choice((1, 2, 3, 4, 5, 8, 13, 40)) * p.divisor for p in PARAMETERS[1:]]
        numbers = [2**31 - number if self.random.random() < 0.2 else number for number in numbers]
        signs = [1 if p.non_negative else self.random.choice((1, -1)) for p in PARAMETERS[1:]]
        return [np.uint64(2**40 + 16), *(np.int32(number * sign) for number, sign in zip(numbers, signs))]

    def runs(self, count):
        """The values for several sets of arguments, but for those that divide by zero, which may give anything."""
        for _ in range(count):
            values = values_of(self.function, self.arguments())
            divisors = (value.op.operands[1] for value in values if value.made_by("rem", "quot") and value.shape)
            if all(values[divisor].all() for divisor in divisors):
                yield values


def values_of(function, arguments):
    interpreter = Interpreter(Memory([]), (1, 1, 1), (0, 0, 0), {})
    with np.errstate(all="ignore"):
        for _ in interpreter.run(function.body, arguments):
            pass
    return interpreter.values
