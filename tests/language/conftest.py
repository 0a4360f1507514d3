"""The fixture `check` runs a function of tiles on a target and compares everything that it returns."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

DTYPES = {
    **{getattr(torch, name): getattr(tl, name) for name in "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()},
    **{getattr(torch, name): getattr(tl, name) for name in "float16 bfloat16 float32 float64".split()},
    **{torch.bool: tl.int1, torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5},
    **{torch.float8_e4m3fnuz: tl.float8e4b8, torch.float8_e5m2fnuz: tl.float8e5b16},
}
GUARD_BYTES, GUARD = 64, 0xA5


@tw.jit
def pointers_of(buffer, place: tl.constexpr):
    start, dtype, shape = place[0], place[1], place[2]
    offsets = 0
    for axis in tl.static_range(len(shape)):
        offsets = tl.expand_dims(offsets, axis) * shape[axis] + tl.arange(0, shape[axis])
    return (buffer + start).to(tl.pointer_type(dtype)) + offsets


@tw.jit
def apply(source, sink, function: tl.constexpr, inputs: tl.constexpr, outputs: tl.constexpr, constants: tl.constexpr):
    results = function(*[tl.load(pointers_of(source, place)) for place in inputs], *constants)
    tl.static_assert(len(results) == len(outputs), f"{len(results)} results")
    for n in tl.static_range(len(outputs)):
        tl.static_assert(results[n].dtype == outputs[n][1], f"result {n} is {results[n].dtype}, not {outputs[n][1]}")
        tl.static_assert(results[n].shape == outputs[n][2], f"result {n} is {results[n].shape}, not {outputs[n][2]}")
        tl.store(pointers_of(sink, outputs[n]), results[n])


def laid_out(tensors):
    """A buffer of guard bytes with room for the tensors, a view of it for each, and where those are."""
    starts = [0]
    for tensor in tensors:
        starts.append(starts[-1] + tw.cdiv(tensor.nbytes, 16) * 16 + GUARD_BYTES)
    buffer = torch.full((starts[-1] + GUARD_BYTES,), GUARD, dtype=torch.uint8)
    views = [buffer[start : start + x.nbytes].view(x.dtype).view(x.shape) for start, x in zip(starts, tensors)]
    return buffer, views, tuple((start, DTYPES[x.dtype], tuple(x.shape)) for start, x in zip(starts, tensors))


@pytest.fixture
def check(tw_target):
    def check(function, inputs, expected, *constants, rtol=0.0, atol=0.0, **options):
        """`function` takes a tile for each input, then the constants, and returns a tuple like `expected`."""
        inputs, expected = ([torch.as_tensor(x) for x in group] for group in (inputs, expected))
        (source, slots, input_places), (sink, results, output_places) = laid_out(inputs), laid_out(expected)
        for slot, value in zip(slots, inputs):
            slot.copy_(value)
        written = sink.to(tw_target.device)
        apply[(1,)](source.to(tw_target.device), written, function, input_places, output_places, constants, **options)
        sink.copy_(written)
        for n, (result, wanted) in enumerate(zip(results, expected)):
            if wanted.is_floating_point():
                torch.testing.assert_close(
                    result.double(), wanted.double(), rtol=rtol, atol=atol, equal_nan=True, msg=f"result {n}: ".__add__
                )
            else:
                assert result.tolist() == wanted.tolist(), f"result {n}"
            result.reshape(-1).view(torch.uint8).fill_(GUARD)
        assert (sink == GUARD).all(), "the kernel wrote outside its results"

    torch.manual_seed(0)
    return check
