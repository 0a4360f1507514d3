"""Kernels as people save, nest and share them."""

import collections
import enum
import linecache

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

TEXT = '''import tilewright as tw
import tilewright.language as tl

class Holder:
    @staticmethod
    @tw.jit
    def kernel(out,
               größe: "tl.constexpr" = 4):  # café
        """A docstring
that returns to the margin."""
# and a comment that does
        index = tl.arange(0, größe); tl.store(out + index, \\
            index + len("é"))
kernel = Holder.kernel'''


def stored(kernel, *args, size=4, **kwargs):
    with tw.target("interpreter"):
        kernel[(1,)](out := torch.zeros(size), *args, **kwargs)
    return out.tolist()


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("    ", "\t").encode(),
        TEXT.replace("class", "\f\nclass").replace("café", "a\u2028b\x0cc").encode(),
        TEXT.encode("utf-8-sig"),
        ("# -*- coding: latin-1 -*-\n" + TEXT).encode("latin-1"),
        ("from __future__ import annotations\n" + TEXT).encode(),
    ],
    ids="plain crlf cr tabs form_feeds bom latin1 future".split(),
)
def test_however_the_file_was_saved(load, saved):
    assert stored(load(saved).kernel) == [1, 2, 3, 4]


@pytest.mark.parametrize("annotation", ["typing.Optional[tl.constexpr]", "tl.constexpr | None", "tl.constexpr[int]"])
def test_however_a_constexpr_is_annotated(load, annotation):
    source = f"import typing\n@tw.jit\ndef kernel(out, N: {annotation}):\n    tl.store(out + tl.arange(0, N), 1)"
    assert stored(load(source).kernel, 3) == [1, 1, 1, 0]


def test_a_notebook_cell(monkeypatch):
    name = "<ipython-input-7-1f2e3d>"
    monkeypatch.setitem(linecache.cache, name, (len(TEXT), None, (TEXT + "\n").splitlines(keepends=True), name))
    exec(compile(TEXT, name, "exec"), namespace := {"__name__": "__main__"})
    assert stored(namespace["kernel"]) == [1, 2, 3, 4]


def test_a_file_that_is_edited_after_its_import(load):
    module = load(TEXT.encode())
    with open(module.__file__, "w") as file:
        file.write("nothing = None\n")
    assert stored(module.kernel) == [1, 2, 3, 4]


def test_a_file_that_is_edited_before_its_factory_is_called(load):
    text = "def make():\n    @tw.jit\n    def {}(out):\n        tl.store(out, {})\n    return kernel\n"
    module = load(text.format("kernel", 1))
    with open(module.__file__, "w") as file:
        file.write("\n\n" + text.format("another", 20))
    with pytest.raises(tw.CompilationError, match="edited since it was imported"):
        stored(module.make())


Pair = collections.namedtuple("Pair", "low high")


class Mode(enum.Enum):
    UP = 1


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @tw.jit
    def scale(self, x):
        return x * self.factor


@tw.constexpr_function
def bits_in(n):
    return len(f"{n:b}")


@tw.jit
def total_of(*terms, start=tl.constexpr(100)):  # noqa: B008
    return sum(terms, start)


def test_closures_methods_named_tuples_and_constexpr_functions():
    offset = 7

    @tw.jit
    def kernel(out, n, scaler: tl.constexpr, mode: tl.constexpr):
        pair = Pair(n, high=n + 1)
        for _ in range(n):
            pair = Pair(pair.high, pair.low + pair.high)
        WIDTH: tl.constexpr = bits_in(9)
        terms = [tl.arange(0, WIDTH) * k for k in range(3) if k != 1]
        if mode == Mode.UP and not isinstance(n, tl.constexpr) and isinstance(WIDTH, tl.constexpr):
            terms += [scaler.scale(pair.low), offset]
        else:
            tl.no_such_name()
        tl.store(out + tl.arange(0, WIDTH.value), total_of(*terms))

    assert stored(kernel, 3, Scaler(10), Mode.UP) == [100 + 2 * k + 110 + 7 for k in range(4)]


def test_whatever_a_kernel_read_may_be_rebound(load):
    settings = load("STEP = 1\nclass Base:\n    GAIN = 1\nclass Derived(Base):\n    pass")
    module = load("""
        BIAS, HIDDEN = tl.constexpr(1), 1

        @tw.constexpr_function
        def hidden():
            return HIDDEN

        @tw.jit
        def kernel(out):
            tl.store(out, BIAS + 10 * settings.STEP + 100 * settings.Derived.GAIN + 1000 * hidden())
    """)
    module.settings, results = settings, []
    for owner, name in [(module, "BIAS"), (settings, "STEP"), (settings.Base, "GAIN"), (module, "HIDDEN")]:
        results += stored(module.kernel, size=1)
        setattr(owner, name, 2)
    assert results + stored(module.kernel, size=1) == [1111, 1112, 1122, 1222, 2222]


def test_whatever_a_kernel_read_of_an_object_may_change():
    class Settings:
        __slots__ = ("slot", "__dict__")
        default = 1

        @property
        def computed(self):
            return 100 * self.behind_property

        def asked(self):
            return 1000 * self.behind_method

    @tw.jit
    def kernel(out, settings: tl.constexpr):
        tl.store(out, settings.slot + 10 * settings.default + settings.computed + settings.asked())

    settings, results = Settings(), []
    settings.slot = settings.behind_property = settings.behind_method = 1
    for name in ("slot", "default", "behind_property", "behind_method"):
        results += stored(kernel, settings, size=1)
        setattr(settings, name, 2)
    assert results + stored(kernel, settings, size=1) == [1111, 1112, 1122, 1222, 2222]


def test_a_constexpr_list_changes_in_place():
    @tw.jit
    def kernel(out):
        shape: tl.constexpr = list()
        for size in tl.static_range(1, 4):
            shape.append(size)
        shape.insert(0, shape.pop())
        tl.static_assert(tl.zeros(shape, tl.int8).shape == (3, 1, 2))
        for n in tl.static_range(len(shape)):
            tl.store(out + n, shape[n])

    assert stored(kernel) == [3, 1, 2, 0]


def test_a_kernel_in_a_class_is_launched_through_an_instance():
    class Layer:
        @tw.jit
        def kernel(out):
            tl.store(out, 3)

    assert stored(Layer().kernel, size=1) == [3]


def test_a_marked_builtin_gets_tiles_and_wrapped_constants(load):
    module = load("""
        def other_if_masked(mask, other, _semantic):
            return tl.constexpr(-other.value) if isinstance(mask, tl.constexpr) and mask.value is None else other

        other_if_masked.__triton_builtin__ = True

        @tw.jit
        def kernel(out):
            at = tl.arange(0, 4)
            tl.store(out + at, other_if_masked(at < 3, at) * other_if_masked(None, other=2))
    """)
    out = torch.zeros(4)
    module.kernel[(1,)](out)
    assert out.tolist() == [0, -2, -4, -6]
