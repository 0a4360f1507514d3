"""What a kernel's author is told about a mistake, and about input past a limit."""

import textwrap

import pytest
import torch

import tilewright as tw

HELPERS = """
import torch

def plain(x):
    return x

@tw.jit
def forever(x):
    return forever(x)

@tw.jit
def doubling(x, DEPTH: tl.constexpr):
    return doubling(x, DEPTH - 1) + doubling(x, DEPTH - 1) if DEPTH else x

TABLE = [1, 2]
"""


def refusal(load, body):
    head = "@tw.jit\ndef kernel(p, n):\n    x = tl.load(p + tl.arange(0, 16))\n"
    module = load(HELPERS + head + textwrap.indent(body, "    "))
    with pytest.raises(tw.CompilationError) as caught:
        module.kernel.compile(torch.zeros(16), 5, target="interpreter")
    return caught.value


@pytest.mark.parametrize(
    "body, says",
    [
        ("tl.lod(p)", "did you mean `load`?"),
        ("width = 1\ny = widht", "did you mean `width`?"),
        ("x.reshpe(4, 4)", "did you mean `reshape`?"),
        ("tl.load(p, maks=n > 0)", "did you mean `mask`?"),
        ("forever(y=1)", "no parameter `y`"),
        ("plain(x)", "give it @tw.jit"),
        ("y = TABLE[0]", "the global `TABLE` is a list"),
        ("y = [x]\nz = y\ny.append(x)", "items += [item]"),
        ("y = []\nz = []\nz.append(y)\ny.append(x)", "cannot change in place"),
        ("y = [x]\nfor v in y:\n    y.append(v)", "cannot change in place"),
        ("y = (x, x)\ny[0] = x", "cannot change in place"),
        ("y: tl.constexpr = list()\nfor i in range(n):\n    y.append(i)", "cannot change in place"),
        ("y: tl.constexpr = list()\nif n > 0:\n    y.append(1)", "cannot change in place"),
        ("y: tl.constexpr = list()\nz: tl.constexpr = (y, 1)\ny.append(1)", "cannot change in place"),
        ("y: tl.constexpr = list()\ny = x.shape\ny.append(1)", "cannot change in place"),
        ("tl.core.extern_elementwise('', '', [x], None, is_pure=True)", "link no external library"),
        ("y = tl.arange(0, 16) < p", "arrives in a kernel as a pointer"),
        ("y = p > 0", "arrives in a kernel as a pointer"),
        ("y = n.to(tl.int64) != p", "arrives in a kernel as a pointer"),
        ("y = x * p", "arrives in a kernel as a pointer"),
        ("tl.store(p.to(tl.pi32_t), p)", "arrives in a kernel as a pointer"),
        ("tl.full((4,), p, tl.int32)", "arrives in a kernel as a pointer"),
        ("y = p[0]", "tl.load(pointer + offset)"),
        ("y = p.shape[0]", "pass a tensor's sizes as arguments"),
        ("torch.exp(x)", "`torch.exp` cannot take run-time values"),
        ("y = max(x)", "tl.max reduces a tile"),
        ("tl.arange(0, n)", "known at compile time"),
        ("y = x.to(tl.int8) + 300", "300 does not fit in int8"),
        ("y = n.to(tl.uint32) + (-1)", "-1 does not fit in uint32"),
        ("y = n & 0xFFFFFFFF", "does not fit in int32"),
        ("y = n // n.to(tl.uint32)", "differ in sign"),
        ("y = x // 2", "// needs integers"),
        ("y = x**2", "** is not defined"),
        ("y = x.to(tl.float8e5) + n", "no common type"),
        ("x.to(tl.float64, fp_downcast_rounding='rtz')", "narrower float"),
        ("tl.load(p, other=1.0)", "without a `mask`"),
        ("tl.store(p, x)", "cannot be broadcast"),
        ("tl.atomic_max(p.to(tl.pointer_type(tl.float16)), 1)", "not defined on fp16"),
        ("y = x[16]", "out of range"),
        ("y = x[n]", "use tl.gather"),
        ("x[0] = 1", "never change"),
        ("if x > 0:\n    pass", "must be a scalar"),
        ("if n > 0:\n    y = 1\nx += y", "only one branch"),
        ("for i in range(n):\n    y = 1\nx += y", "only inside a loop"),
        ("y = 0\nfor i in range(n):\n    y += 0.5", "int32 before the loop and fp32 inside"),
        ("y = 0.0\nif n > 0:\n    y = x", "fp32[16] on one path and fp32 on the other"),
        ("for i in (1, 2):\n    y = n\n    if n > i:\n        break\n    y = x\nx += y", "on one path"),
        ("for i in range(n):\n    n = 1\n    x += 1\n    for x in range(3):\n        pass", "next iteration"),
        ("tl.reduce(x, 0, forever)", "must take 2 arguments"),
        ("tl.static_assert(x.shape[0] == 8, 'eight please')", "eight please"),
        ("tl.zeros((2048, 1024), tl.int8)", "the limit is 1048576"),
        ("tl.zeros((3,) * 12, tl.int8)", "the limit is 1048576"),
        ("tl.arange(0, 2**30)", "the limit is 1048576"),
        ("for i in tl.static_range(10**12):\n    x += 1", "limit for an unrolled loop is 4096"),
        ("for i in tl.static_range(4000):\n    for j in tl.static_range(4000):\n        x += 1", "passes the limit"),
        ("doubling(x, 30)", "passes the limit"),
        ("forever(x)", "limit of 40"),
        ("y = tuple(forever)", "cannot be iterated"),
        ("y = 1 in forever", "not defined on 1 and the function forever"),
        ("y = 9**9**9", "too large"),
        ("y = [0] * 10**10", "too large"),
    ],
)
def test_the_message_names_the_cause(load, body, says):
    assert says in refusal(load, body).message


def test_an_error_shows_the_chain_of_calls_with_carets(load):
    module = load("""
        @tw.jit
        def helper(größe):
            return größe + 1 + tl.sort(größe) * 2

        @tw.jit
        def kernel(n):
            y = 1 + helper(n)
    """)
    with pytest.raises(tw.CompilationError) as caught:
        module.kernel.compile(3, target="interpreter")
    assert str(caught.value).splitlines()[1:] == [
        f'  File "{module.__file__}", line 10, in kernel',
        "    y = 1 + helper(n)",
        "            ^^^^^^^^^",
        f'  File "{module.__file__}", line 6, in helper',
        "    return größe + 1 + tl.sort(größe) * 2",
        "                       ^^^^^^^^^^^^^^",
    ]


def test_an_error_is_not_buried_under_the_runtimes_frames(load):
    kernel = load("@tw.jit\ndef kernel(n):\n    tl.arange(0, n)").kernel
    for launch in kernel[(1,)], kernel[(1,)], kernel.compile:
        with pytest.raises(tw.CompilationError) as caught:
            launch(3)
        assert len(caught.traceback) <= 3


def test_a_kernel_without_source_is_refused():
    exec("def kernel(n):\n    pass", namespace := {})
    with pytest.raises(tw.CompilationError, match="source of kernel cannot be read"):
        tw.jit(namespace["kernel"]).compile(3, target="interpreter")
