"""The index analysis remembers what it derived, from one function to the next. That must never show in its answers."""

from itertools import permutations, product

from tilewright.compiler.analysis.index import IndexAnalysis, facts
from tilewright.compiler.ir import Builder, Function, Parameter
from tilewright.compiler.ir import types as t

DTYPES = (t.int8, t.uint8, t.int32, t.uint32, t.int64)


def near_twins(dtype, size, number, divisor):
    """These functions have operations that differ in one thing alone: a type, a shape, an attribute or a fact."""
    b = Builder()

    def body(start):
        line = b.add(b.cast(b.op("arange", size=size), dtype), start)
        for name in ("add", "mul", "quot", "rem", "shl", "shr", "and", "lt"):
            b.apply(name, line, number)
        for to in DTYPES:
            b.cast(line, to)
        for shape in ((1, size, 1), (2, size // 2, 1)):
            cube = b.broadcast(b.reshape(line, shape), (*shape[:2], size))
            for order in permutations(range(3)):
                b.op("permute", cube, order=order)

    return Function("twins", [Parameter("start", dtype, divisor, non_negative=True)], b.region([dtype], body))


def every_fact(function):
    analysis = IndexAnalysis(function)
    return [analysis[op.result] for op in function.body.walk()]


def test_facts_do_not_depend_on_what_was_analysed_before(monkeypatch):
    functions = [near_twins(*each) for each in product(DTYPES, (4, 16), (3, 4), (1, 16))]
    remembered = [every_fact(function) for function in functions]
    monkeypatch.setattr(facts, "_premises", lambda op, operands: op)
    monkeypatch.setattr(facts, "DERIVED", {})
    assert remembered == [every_fact(function) for function in functions]


def test_only_so_many_are_kept(monkeypatch):
    function = near_twins(t.int32, 16, 4, 16)
    expected = every_fact(function)
    monkeypatch.setattr(facts, "DERIVED", {})
    monkeypatch.setattr(facts, "_MOST_DERIVED", 5)
    assert every_fact(function) == expected and 0 < len(facts.DERIVED) <= 5
