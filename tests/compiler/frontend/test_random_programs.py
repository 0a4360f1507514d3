"""Seeded random control flow gives what Python gives."""

import random

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


class Writer:
    def __init__(self, seed):
        self.random, self.loops = random.Random(seed), 0

    def value(self, names):
        first, second = self.random.choices(names, k=2)
        return self.random.choice(
            [f"({first} * 3 + {second} + 1) % 23", f"({first} ^ {second})", f"({first} if {self.test(names)} else 5)"]
        )

    def test(self, names):
        first, second = self.random.choices(names, k=2)
        bound = self.random.randrange(6)
        options = [f"{first} % 3 == 1", f"{first} < {second}", f"1 < {first} <= {bound + 2}", f"{first} == {bound}"]
        return self.random.choice([*options, f"not {first} or {second} > 9", f"{first} in (2, {bound})"])

    def suite(self, names, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            lines += self.statement(names, depth, in_loop)
        return [f"    {line}" for line in lines]

    def statement(self, names, depth, in_loop):
        kind = self.random.choice(["set", "set", "leave", *(["if", "if", "for", "while"] if depth else [])])
        if kind == "set":
            return [f"{self.random.choice('xyz')} = {self.value(names)}"]
        if kind == "leave":
            way = self.random.choice([f"return {self.value(names)} + 100", *["break", "continue"] * 2 * in_loop])
            return [f"if {self.test(names)}:", f"    {self.random.choice('xyz')} += 1", f"    {way}"]
        if kind == "if":
            lines = [f"if {self.test(names)}:", *self.suite(names, depth - 1, in_loop)]
            for _ in range(others := self.random.choice([0, 0, 0, 1, 2, 9])):
                lines += [f"elif {self.test(names)}:", *self.suite(names, 0 if others > 2 else depth - 1, in_loop)]
            return lines + (["else:", *self.suite(names, depth - 1, in_loop)] if self.random.random() < 0.5 else [])
        self.loops += 1
        index, count = f"i{self.loops}", f"{self.random.choice(names)} % 4"
        body = self.suite([*names, index], depth - 1, True)
        if kind == "while":
            return [f"{index} = 0", f"while {index} < {count}:", f"    {index} += 1", *body]
        iterable = self.random.choice([f"range({count})", f"range({count} + 2, 0, -2)", "(1, 4)"])
        return [f"{index} = 7", f"for {index} in {iterable}:", *body, f"z += {index}"]

    def function(self):
        body = [line for _ in range(2) for line in self.suite(list("abxyz"), 3, False)]
        return "\n".join(["def function(a, b):", "    x, y, z = a, b, 2", *body, "    return x + 50 * y + 2500 * z"])


@tw.jit
def apply_to_pairs(out, function: tl.constexpr):
    a, b = tl.program_id(0), tl.program_id(1)
    tl.store(out + a * 5 + b, function(a, b))


def run(load, seed, device):
    function = load(source := Writer(seed).function()).function
    out = torch.zeros(5, 5, dtype=torch.int32, device=device)
    apply_to_pairs[5, 5](out, tw.jit(function), num_warps=1)
    assert out.tolist() == [[function(a, b) for b in range(5)] for a in range(5)], source


@pytest.mark.parametrize("seed", range(2))
def test_on_each_target(load, tw_target, seed):
    run(load, seed, tw_target.device)


@pytest.mark.parametrize("seeds", [range(2, 25), pytest.param(range(25, 500), marks=pytest.mark.slow)], ids=str)
def test_many_in_the_interpreter(load, seeds):
    with tw.target("interpreter"):
        for seed in seeds:
            run(load, seed, "cpu")
