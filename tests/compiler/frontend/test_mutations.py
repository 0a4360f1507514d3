"""A valid kernel, changed at random, either compiles or gets a readable error on a line of the user's file."""

import ast
import random
import re
import traceback

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

VALID = """
@tw.jit
def larger(a, i, b, j):
    if a > b:
        return a, i
    return b, j

@tw.jit
def kernel(p, q, n, BLOCK: tl.constexpr):
    HALF: tl.constexpr = BLOCK // 2
    rows = tl.multiple_of(tl.program_id(0) * BLOCK, 8) + tl.arange(0, BLOCK)
    window = tl.make_block_ptr(p, (n, n), (n, 1), (0, 0), (BLOCK, BLOCK), (1, 0))
    total = tl.zeros((BLOCK, BLOCK), dtype=tl.float32)
    for k in range(0, n, BLOCK):
        a = tl.load(p + rows[:, None] * n + k + tl.arange(0, BLOCK)[None, :], mask=rows[:, None] < n, other=0.0)
        if k == 64:
            break
        total = tl.dot(a, tl.load(window, boundary_check=(0,)).T, total, input_precision="ieee")
        window = tl.advance(window, (BLOCK, 0))
    best, place = tl.reduce((total, rows[None, :]), 1, larger)
    while tl.atomic_add(q, 1, sem="relaxed") < 3 and n > 0:
        n -= 1
    for step in tl.static_range(2):
        best += tl.cumsum(tl.where(place > step, -best, 1.5), axis=0)
    pair = tl.split(tl.reshape(tl.argmax(total, 0) >> 1, [HALF, 2]))
    tl.static_assert(len(pair) == 2, f"{HALF}")
    tl.make_tensor_descriptor(q, [n], [1], [HALF]).store([0], tl.gather(pair[0], pair[1], 0) + place[:HALF])
    tl.store(p + rows, (best / max(n, 1)).to(p.dtype.element_ty), mask=rows < n if HALF else None)
"""
EXPRESSIONS = [
    *"None 'text' b'x' 0 -1 3 2.5 1j True ... 2**70 1e999 () (1,n) [rows] {1:2} {n} (p,p) 2.0**9999 9**9**9".split(),
    *"tl tl.load tl.float16 tl.pointer_type(tl.int8) larger p n rows total window missing open int n.x 1//0".split(),
    *"lambda:0 (yield) (n:=1) range(n) rows[n] rows[1:0] len(n) rows>0".split(),
    "[i for i in range(n)]",
]
STATEMENTS = [
    *("del n", "import os", "global g", "pass", "return n", "n.x = 1", "rows[0] = 1", "a, b = n", "a, *b = 1, 2"),
    *("def f(): pass", "class C: pass", "with n: pass", "try: pass\nfinally: pass", "raise ValueError('no')"),
    *("match n:\n case 1: pass", "for i in n: pass", "while True: pass", "if rows: pass", "n = 0.5", "kernel[1](p)"),
]
OPERATORS = [ast.Add, ast.Sub, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.MatMult, ast.LShift, ast.RShift, ast.BitOr]
FUNCTIONS = sorted(name for name in tl.__all__ if callable(getattr(tl, name)) and name != "static_print")
PYTHON_INTERNALS = re.compile(
    r"NoneType|object at 0x|<locals>|<lambda>|<class|<function|<module|object has no attribute|object is not|__\w+__"
    r"|unhashable|unsupported operand|not supported between|values to unpack|positional argument:|tilewright\.\w+\.\w"
)


def mutate(tree, choose):
    places = [
        (parent, field, index, child)
        for function in tree.body
        for statement in function.body
        for parent in ast.walk(statement)
        for field, value in ast.iter_fields(parent)
        for index, child in (enumerate(value) if isinstance(value, list) else [(None, value)])
        if isinstance(child, ast.expr | ast.stmt | ast.operator | ast.keyword) and not isinstance(parent, ast.JoinedStr)
    ]
    parent, field, index, child = choose(places)
    if isinstance(child, ast.stmt):
        new = ast.parse(choose(STATEMENTS)).body[0]
    elif isinstance(child, ast.operator):
        new = choose(OPERATORS)()
    elif isinstance(child, ast.keyword):
        new = ast.keyword(choose(["axis", "mask", "dtype", child.arg[1:]]), child.value)
    elif field == "func" and choose([True, True, False]):
        new = ast.parse(f"tl.{choose(FUNCTIONS)}").body[0].value
    elif field == "args" and choose([True, False, False, False]):
        return parent.args.pop(index)
    else:
        new = ast.parse(choose(EXPRESSIONS)).body[0].value
    setattr(parent, field, new) if index is None else getattr(parent, field).__setitem__(index, new)


def outcomes(load, seeds):
    arguments = torch.zeros(4, dtype=torch.float16), torch.zeros(4, dtype=torch.int32), 100
    load(VALID).kernel.compile(*arguments, BLOCK=16, target="interpreter")
    for seed in seeds:
        mutate(tree := ast.parse(VALID), random.Random(seed).choice)
        try:
            module = load(ast.unparse(tree))
        except SyntaxError:
            continue
        try:
            module.kernel.compile(*arguments, BLOCK=16, target="interpreter")
        except tw.CompilationError as error:
            yield seed, module, error


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 4000), marks=pytest.mark.slow)], ids=str)
def test_every_failure_is_a_readable_compilation_error(load, seeds):
    refused = 0
    for seed, module, error in outcomes(load, seeds):
        refused += 1
        assert all(frame.file == module.__file__ for frame in error.location.chain()) and "^" in str(error), seed
        assert not PYTHON_INTERNALS.search(error.message), (seed, str(error))
        frames = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        assert sum("frontend" in name and name != __file__ for name in frames) <= 1 and error.__context__ is None
    assert refused > len(seeds) // 2
