"""From a seed to a kernel with its arguments."""

from functools import partial

from .kernels import (
    accesses,
    chains,
    elementwise,
    expressions,
    inexact,
    products,
    quantised,
    recurrences,
    rows,
    statements,
)
from .kernels.choices import Choices
from .kernels.kernel import Kernel


def _any_statements(k, sizes, count):
    k.sizes = tuple(k.pick(*sizes) for _ in range(3))
    statements.body(k, count)
    if not any(getattr(value, "written", False) for _, value in k.arguments):
        accesses.store(k, expressions.some(k))


def _general(k):
    k.start(k.pick((1,), (1,), (2,), (3,), (2, 2)))
    sizes = [16, 16, 32, 32, 64, 64, 128, 256, 1024, 8, 4, 2, 1]
    sizes += [3, 5, 24, 48, 80, 96, 100] * (k.chance(35) and not k.portable)
    _any_statements(k, sizes, 8)


def _tiny(k):
    """Many programs with so little to do that they may share a workgroup, or even a subgroup."""
    k.start(k.pick((5,), (9,), (16,), (21,), (7, 2)))
    _any_statements(k, [8, 16, 4, 2, 32, 1, *[3, 12] * (not k.portable)], 3)


def _repeats(k):
    k.start((k.pick(1, 2),))
    k.sizes = (64, 256, 32, 16)
    accesses.through_repeats(k, expressions.some(k, (1, 1, 2)))
    statements.body(k, 1)


def _in_place(k):
    """On tiles that are large enough for several subgroups and the matrix units."""
    k.start(k.pick((2,), (1,), (3,)))
    k.sizes = (64, 64, 64, 32, 128)
    expressions.overwrite(k)


KINDS = {
    "general": _general,
    "matmul": products.matmul,
    "attention": products.attention,
    "tall": partial(products.matmul, tall=True),
    "large": partial(products.matmul, large=True),
    "chain": chains.chain,
    "powers": chains.powers,
    "quantised": quantised.packed_weights,
    "scaled": quantised.microscaled,
    "tiny": _tiny,
    "rows": rows.rows,
    "crowded": partial(rows.rows, crowded=True),
    "recurrence": recurrences.recurrence,
    "in-place": _in_place,
    "repeats": _repeats,
    "cancellation": elementwise.cancellation,
    "stream": elementwise.stream,
    "total": inexact.running_total,
    "softmax": inexact.softmax_attention,
    "long": inexact.long_product,
}
_ROTATION = (
    "general matmul stream general attention in-place general matmul total general "
    "stream matmul general softmax rows matmul chain total long rows "
    "recurrence quantised tiny chain large rows scaled recurrence general repeats cancellation powers"
).split()


def kind_of(seed):
    return _ROTATION[seed % len(_ROTATION)]


def generate(seed, portable=False, kind=None, plain=frozenset()):
    """The case, and the decisions in it that could be simpler."""
    choices = Choices(seed, plain)
    k = Kernel(choices, portable)
    KINDS[kind or kind_of(seed)](k)
    return k.case(), choices.fancy
