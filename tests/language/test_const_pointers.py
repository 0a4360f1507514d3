"""A write through a `tl.const` pointer is an error on the author's line, however the pointer got there."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def advanced(pointer):
    return pointer + 1


@tw.jit
def scribble(weights: tl.const, out, n, HOW: tl.constexpr):
    at = tl.arange(0, 4)
    if HOW == "direct":
        tl.store(weights + at, 1)  # direct
    if HOW == "atomic":
        tl.atomic_max(weights + at, 1)  # atomic
    if HOW == "swap":
        tl.atomic_cas(weights, 0.0, 1.0)  # swap
    if HOW == "call":
        tl.store(advanced(weights), 1)  # call
    if HOW == "block":
        tl.store(tl.make_block_ptr(weights, [4], [1], [0], [4], [0]).advance([n]), 1)  # block
    if HOW == "descriptor":
        tl.make_tensor_descriptor(weights, [4], [1], [4]).store([0], tl.zeros([4], tl.float32))  # descriptor
    if HOW == "where":
        tl.atomic_xchg(tl.where(at < n, out + at, weights + at), 1)  # where
    if HOW == "branch":
        tl.store(out if n > 2 else weights, 1)  # branch
    if HOW == "loop":
        for _ in range(n):
            tl.store(out, 1)  # loop
            out = weights
    if HOW == "cast":
        tl.store(out.to(tl.pointer_type(tl.float32, const=True)), 1)  # cast


@pytest.mark.parametrize("how", "direct atomic swap call block descriptor where branch loop cast".split())
def test_a_write_through_a_const_pointer_is_refused(how):
    weights = torch.zeros(4)
    with pytest.raises(tw.CompilationError, match="constant pointer") as error:
        scribble[(1,)](weights, torch.zeros(4), 3, how)
    assert f"# {how}" in str(error.value) and not weights.any()


@pytest.mark.parametrize("annotation", ["tl.const", "*kfp32", tl.pointer_type(tl.float32, const=True)])
def test_every_spelling_counts_also_for_the_parts_of_a_tuple(annotation):
    def first(pointers: annotation):
        tl.store(pointers[0], 1)

    with pytest.raises(tw.CompilationError, match="constant pointer"):
        tw.jit(first)[(1,)]((torch.zeros(1, dtype=torch.bool),))


def test_a_const_pointer_can_be_read_asked_about_and_cast(tw_target):
    @tw.jit
    def kernel(source: tl.const, out, n):
        at = tl.arange(0, 4)
        tl.static_assert(source.dtype.is_const() and (source + at).dtype.is_const() and not out.dtype.is_const())
        x = tl.load(tl.where(at < n, source + at, out + at))
        tl.store(out + at, x)
        tl.store(source.to(tl.pointer_type(tl.float32)) + at, x + 1)

    source, out = torch.ones(4, device=tw_target.device), torch.zeros(4, device=tw_target.device)
    kernel[(1,)](source, out, 2)
    assert out.tolist() == [1, 1, 0, 0] and source.tolist() == [2, 2, 1, 1]
