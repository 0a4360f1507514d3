"""From a seed to a kernel with its arguments."""

from functools import partial

from . import accesses, elementwise, expressions, inexact, products, statements
from .choices import Choices
from .kernel import Kernel


def _general(k):
    k.start(k.pick((1,), (1,), (2,), (3,), (2, 2)))
    sizes = [16, 16, 32, 32, 64, 64, 128, 256, 1024, 8, 4, 2, 1]
    sizes += [3, 5, 24, 48, 80, 96, 100] * (k.chance(35) and not k.portable)
    k.sizes = tuple(k.pick(*sizes) for _ in range(3))
    statements.body(k, 8)
    if not any(getattr(value, "written", False) for _, value in k.arguments):
        accesses.store(k, expressions.some(k))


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
    "in-place": _in_place,
    "stream": elementwise.stream,
    "total": inexact.running_total,
    "softmax": inexact.softmax_attention,
    "long": inexact.long_product,
}
_ROTATION = (
    "general matmul stream general attention in-place general matmul total general "
    "stream matmul general softmax stream matmul general total long"
).split()


def kind_of(seed):
    return _ROTATION[seed % len(_ROTATION)]


def generate(seed, portable=False, kind=None, plain=frozenset()):
    """The case, and the decisions in it that could be simpler."""
    choices = Choices(seed, plain)
    k = Kernel(choices, portable)
    KINDS[kind or kind_of(seed)](k)
    return k.case(), choices.fancy
