"""From a seed to a kernel with its arguments."""

from functools import partial

from .kernels import (
    accesses,
    assembly,
    elementwise,
    expressions,
    flat_indices,
    inexact,
    launches,
    maths,
    patterns,
    ranges,
    read_only,
    recurrences,
    rows,
    sorting,
    statements,
    tails,
)
from .kernels.choices import Choices
from .kernels.dots import chains, handshakes, products, quantised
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


# The loops over tiles are `while` loops, count near their type's limits, or test for their first iteration; products
# have 32 rows, or split fp32 operands in two. Any habit, also "regular", makes the deepest pipelines likelier.
_HABITS = ("while", "far", "first", "short", "tf32x3")


def _one_of(kinds, habits=(None,), then=lambda k: None):
    """A kernel of one of the kinds, with one of the habits and perhaps any other, which `then` may rewrite."""

    def write(k):
        k.habits = {k.pick(*habits), k.pick(*[None] * 10, *_HABITS)} - {None}
        with k.choices.scope():
            KINDS[k.pick(*kinds.split())](k)
        then(k)

    return write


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
    "split": inexact.split_product,
    "rescaled": inexact.rescaled_product,
    "while": _one_of("attention attention attention matmul matmul chain", ("while", "while", "while", "far")),
    "first": _one_of("matmul matmul attention chain", ("first",)),
    "short": _one_of("matmul large quantised attention", ("short",)),
    "nested": chains.nested,
    "handshake": handshakes.handshake,
    "folded": _one_of("rows rows rows rows stream recurrence attention matmul flat sort", then=launches.fold),
    "tuned": _one_of("stream stream repeats rows", then=launches.tune),
    "assembly": _one_of("stream tiny rows recurrence matmul", ("regular",), then=assembly.use_assembly),
    "patterns": patterns.patterns,
    "tails": tails.tails,
    "flat": flat_indices.flat,
    "sort": sorting.sort,
    "maths": maths.maths,
    "zeros": elementwise.signed_zeros,
    "limits": ranges.near_the_limits,
    "const": read_only.through_const,
}
_ROTATION = (
    "general matmul stream general attention in-place general matmul total general "
    "stream matmul general softmax rows matmul chain total long rows "
    "recurrence quantised tiny chain large rows scaled recurrence general repeats cancellation powers "
    "while flat rescaled folded maths handshake zeros first sort limits "
    "nested const short flat rescaled tuned while split folded assembly "
    "patterns tails handshake patterns tails flat rescaled"
).split()


def kind_of(seed):
    return _ROTATION[seed % len(_ROTATION)]


def generate(seed, portable=False, kind=None, plain=frozenset()):
    """The case, and the decisions in it that could be simpler."""
    choices = Choices(seed, plain)
    k = Kernel(choices, portable)
    KINDS[kind or kind_of(seed)](k)
    return k.case(), choices.fancy
