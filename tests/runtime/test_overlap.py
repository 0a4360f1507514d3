"""Arguments that share memory: a launch finds them, and the kernel then keeps their accesses in order."""

import itertools
import random

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.runtime.caching import specialisation
from tilewright.runtime.launch.overlap import alias_groups, bytes_spanned
from tilewright.tools.tensor_descriptor import TensorDescriptor


def groups_of(compiled):
    groups = {}
    for parameter in compiled.function.parameters:
        groups.setdefault(parameter.alias_group, []).append(parameter.name)
    return sorted(names for number, names in groups.items() if number is not None)


@tw.jit
def add(a, b, out):
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(a + at) + tl.load(b + at))


@tw.jit
def copy_then_read_back(source, target, seen, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr):
    r = tl.arange(0, 64)
    square = r[:, None] * 64 + r[None, :]
    x = tl.load(source + square)
    tl.store(
        target + r[:, None] * ROW_STRIDE + r[None, :] * COLUMN_STRIDE, (x + 1).to(target.dtype.element_ty, bitcast=True)
    )
    tl.store(seen + square, tl.load(source + square))


VIEWS = {
    "transposed": lambda memory: memory[:4096].view(64, 64).T,
    "shifted": lambda memory: memory[1:4097].view(64, 64),
    "other dtype": lambda memory: memory[256:].view(torch.int32).view(64, 64),
}


@pytest.mark.parametrize("view", VIEWS)
def test_accesses_through_overlapping_arguments_keep_their_order(tw_target, view):
    expected = torch.arange(4096.0 + 256)
    memory, seen = expected.clone().to(tw_target.device), torch.zeros(4096, device=tw_target.device)
    target = VIEWS[view](memory)
    copy_then_read_back[(1,)](memory[:4096], target, seen, *target.stride())
    VIEWS[view](expected).copy_((expected[:4096] + 1).view(target.dtype).view(64, 64))
    assert torch.equal(memory.cpu(), expected) and torch.equal(seen.cpu(), expected[:4096])


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_each_launch_gets_the_variant_for_its_own_overlaps(monkeypatch):
    x, y = torch.zeros(64), torch.zeros(8)
    cases = [
        ((x[:8], x[8:16], x[16:24]), []),  # neighbours in one storage
        ((x, x, y), []),  # only read
        ((x, y, x), [["a", "out"]]),
        ((y, x[4:12], x[:8]), [["b", "out"]]),
        ((x[:8], x[12:20], x[4:16]), [["a", "b", "out"]]),
        ((x[:9], y, x[8:16]), [["a", "out"]]),  # by one element, at the same addresses as the next
        ((x[:8], y, x[8:16]), []),
        ((x[:32:4], y, x[28:36]), [["a", "out"]]),  # strides reach further than the count of elements
        ((x[:32:4], y, x[32:40]), []),
        ((torch.from_numpy(x.numpy()), y, x), [["a", "out"]]),  # two storages over one memory
    ]
    for arguments, expected in cases:
        assert groups_of(add[(1,)](*arguments)) == groups_of(add.warmup(*arguments, grid=(1,))) == expected
    monkeypatch.setattr(add, "bind", None)  # from here on, only the fast path can launch
    for first, second in itertools.permutations(cases, 2):
        assert [groups_of(add[(1,)](*arguments)) for arguments, _ in (first, second)] == [first[1], second[1]]


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_overlaps_are_found_inside_tuples_descriptors_and_wrappers():
    @tw.jit
    def gather(parts, out):
        out.store([0], tl.load(parts[1][0] + tl.arange(0, 8)) + parts[2].load([0]))

    x, y, z = (torch.zeros(8) for _ in range(3))
    cases = [((x, y, z), []), ((z, y, z), [["parts.1.0", "out.0"]]), ((x, z, z), [["parts.2.0", "out.0"]])]
    for (first, second, out), expected in cases * 2:
        parts = 1, (tw.reinterpret(first, tl.float32), None), TensorDescriptor.from_tensor(second, [8])
        assert groups_of(gather[(1,)](parts, TensorDescriptor.from_tensor(out, [8]))) == expected


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_overlaps_are_found_among_many_pointers():
    @tw.jit
    def clear(pointers):
        for n in tl.static_range(len(pointers)):
            tl.store(pointers[n], 0)

    rows = torch.zeros(24, 4).unbind()
    for last, expected in [(23, []), (22, [["pointers.22", "pointers.23"]])] * 2:
        assert groups_of(clear[(1,)]((*rows[:23], rows[last]))) == expected


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_compiled_and_tuned_kernels_follow_the_overlaps_too():
    x, y = torch.ones(8), torch.ones(8)
    apart = add.compile(torch.float32, torch.float32, torch.float32, target="cpu")
    in_place = apart[(1,)](x, y, x)
    assert groups_of(apart) == [] and groups_of(in_place) == [["a", "out"]] and apart.hash != in_place.hash
    tuned = tw.autotune([tw.Config({}, num_warps=4)], key=[])(add)
    assert [groups_of(tuned[(1,)](x, x, out)) for out in (y, x)] == [[], [["a", "b", "out"]]]


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_a_kernel_from_the_disk_knows_what_it_writes_without_a_trace(monkeypatch):
    x, y = torch.ones(8), torch.ones(8)
    hashes = [tw.jit(add.fn)[(1,)](x, x, out).hash for out in (y, x)]
    monkeypatch.setattr(specialisation, "trace", None)
    again = tw.jit(add.fn)
    assert [again[(1,)](x, x, out).hash for out in (y, x)] == hashes


def test_one_binary_serves_every_overlap_on_the_cpu():
    kernel, binaries = tw.jit(add.fn), set()
    for a, b, out in [(0, 8, 16), (0, 8, 0), (4, 16, 0), (0, 12, 4)] * 2:
        memory = torch.arange(24.0)
        expected = memory.slice_scatter(memory[a : a + 8] + memory[b : b + 8], 0, out, out + 8)
        with tw.target("cpu"):
            binaries.add(kernel[(1,)](*(memory[start : start + 8] for start in (a, b, out))).hash)
        assert torch.equal(memory, expected)
    assert len(binaries) == 1


def test_alias_groups_agree_with_sets_of_bytes():
    rng = random.Random(0)
    for _ in range(300):
        extents = {n: (start := rng.randrange(30), start + rng.randrange(1, 9)) for n in range(6)}
        written, groups = set(rng.sample(range(6), 2)), [{n} for n in extents]
        for a, b in itertools.product(written, extents):
            if set(range(*extents[a])) & set(range(*extents[b])):
                joined = [group for group in groups if group & {a, b}]
                groups = [group for group in groups if group not in joined] + [set().union(*joined)]
        assert list(alias_groups(extents, written)) == sorted(tuple(sorted(g)) for g in groups if len(g) > 1)


def test_a_span_runs_from_the_first_byte_to_the_last():
    x = torch.zeros(4, 6)
    assert [bytes_spanned(view) for view in (x, x.T, x[:, :2], x[0].expand(9, 6), x[:0])] == [96, 96, 80, 24, 0]
