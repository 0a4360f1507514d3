"""Launches on arrays that are not PyTorch's."""

import gc
import types
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.tools.tensor_descriptor import TensorDescriptor

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class DLPackOnly:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(DLPackOnly):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


OFFERS = pytest.mark.parametrize("offer", [np.asarray, DLPackOnly, OldDLPack])


@tw.jit
def copy(x, out, n, stride=1, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * stride, mask=i < n).to(tl.float32), mask=i < n)


@tw.jit
def add_into(pair, n, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pair[1] + i, tl.load(pair[0] + i, mask=i < n) + tl.load(pair[1] + i, mask=i < n), mask=i < n)


def numbers(n=50):
    return np.arange(n, dtype=np.float32)


def frozen(array):
    array.flags.writeable = False
    return array


@OFFERS
@pytest.mark.parametrize("target", ["cpu", "interpreter", "sm_80"])
def test_views_are_read_and_written_where_they_lie(offer, target):
    x, out = numbers(200), np.zeros(60, np.float32)
    with tw.target(target):
        for start in 0, 3, 3:
            copy[(1,)](offer(x[start::3]), offer(out[5:]), 50, 3)
            assert out.tolist() == [0] * 5 + x[start::3][:50].tolist() + [0] * 5


@pytest.mark.parametrize(
    "dtype",
    [bool, np.int8, np.uint16, np.intc, np.longlong, np.uint64, np.half, np.double]
    + [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz],
)
def test_dtypes(dtype):
    x = np.array([0, 1, 6, 96]).astype(dtype)
    name = np.dtype(dtype).name
    for offered in x, DLPackOnly(torch.tensor([0, 1, 6, 96]).to(getattr(torch, name))):
        out = np.zeros(4, np.float32)
        with tw.target("interpreter"):
            copy[(1,)](offered, out, 4)
        assert out.tolist() == x.astype(np.float32).tolist()


@OFFERS
def test_an_array_gets_the_binary_of_a_tensor(offer):
    x, out = torch.ones(50), torch.zeros(50)
    compiled = copy.compile(offer(x.numpy()), out, 50, target="cpu")
    assert compiled is copy[(1,)](x, out, 50) is compiled[(1,)](x, offer(out.numpy()), 50)


@OFFERS
@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_arrays_that_overlap_get_a_binary_of_their_own(offer):
    x, fresh = numbers(128), tw.jit(copy.fn)
    apart = fresh[(1,)](offer(x[:64]), offer(x[64:]), 64)
    assert fresh[(1,)](offer(x[:64]), offer(x[16:]), 64) is not apart
    assert x[16:80].tolist() == list(range(64))


def test_empty_and_scalar_arrays():
    out = np.zeros((), np.float32)
    copy[(1,)](np.zeros((0, 3), np.float32), out, 0)
    copy[(1,)](DLPackOnly(np.full((), 7, np.float32)), out, 1)
    assert out == 7


def test_descriptors_and_reinterpreted_arrays():
    @tw.jit
    def corner(source, out):
        tl.store(out + tl.arange(0, 4)[:, None] * 4 + tl.arange(0, 4)[None, :], source.load([4, 4]))

    x, out = numbers(64).reshape(8, 8), np.zeros((4, 4), np.int32)
    corner[(1,)](TensorDescriptor.from_tensor(x, [4, 4]), tw.reinterpret(out, tl.float32))
    assert np.array_equal(out.view(np.float32), x[4:, 4:])
    for source in x, torch.from_numpy(x):
        with pytest.raises(ValueError, match="`out`.*read-only"):
            corner[(1,)](TensorDescriptor.from_tensor(source, [4, 4]), tw.reinterpret(frozen(out), tl.float32))


def test_an_array_that_resembles_a_tensor_is_no_stand_in():
    class Lookalike(DLPackOnly):
        dtype = "float32"

        def data_ptr(self):
            return self.array.ctypes.data

    out = torch.zeros(50)
    copy[(1,)](Lookalike(numbers()), out, 50)
    assert out.tolist() == list(range(50))


@pytest.mark.slow
def test_under_torch_compile():
    def run(x, out):
        copy[(1,)](x, out, 50)
        return out + 1

    out = np.zeros(50, np.float32)
    assert np.array_equal(torch.compile(run, backend="aot_eager")(numbers(), out), numbers() + 1)
    assert np.array_equal(out, numbers())
    with pytest.raises(ValueError, match="read-only"):
        torch.compile(run, backend="aot_eager")(numbers(), frozen(out))


@pytest.mark.parametrize("offer", [np.asarray, DLPackOnly])
def test_a_read_only_array_may_be_read_but_not_written(offer):
    x, total = frozen(numbers()), numbers()
    for _ in range(2):  # the second time, the launch is a familiar one
        add_into[(1,)]((offer(x), offer(total)), 50)
        with pytest.raises(ValueError, match="`pair`.*read-only"):
            add_into[(1,)]((offer(total), offer(x)), 50)
    assert np.array_equal(x, numbers()) and np.array_equal(total, 3 * x)


def test_const_vouches_for_an_array_where_a_store_could_go_anywhere():
    def scatter(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 5.0)

    @tw.jit
    def vouched(table: tl.const):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 5.0)

    out = np.zeros(1, np.float32)
    table = frozen(np.array([out.ctypes.data], np.int64))
    with pytest.raises(ValueError, match="`table`.*tl.const"):
        tw.jit(scatter)[(1,)](table)
    vouched[(1,)](table)
    assert out == 5


@pytest.mark.parametrize(
    "x, error, words",
    [
        (numbers()[::-1], ValueError, "not negative"),
        (DLPackOnly(numbers()[::-1]), ValueError, "not negative"),
        (np.zeros(50, "f4,u1")["f0"], ValueError, "whole elements"),
        (numbers().astype(">f4"), TypeError, "no type for >f4"),
        (np.ma.masked_less(numbers(), 3), TypeError, "masked array"),
        (np.array(["a"], object), TypeError, "no type for object"),
        (DLPackOnly(np.zeros(4, complex)), TypeError, "no type"),
        (OldDLPack(frozen(numbers())), TypeError, "does not share its memory"),
    ],
)
def test_arrays_that_a_kernel_cannot_address(x, error, words):
    with pytest.raises(error, match=f"`x`.*{words}"):
        copy[(1,)](x, numbers(), 50)


@OFFERS
def test_no_array_is_kept_alive(offer):
    x = numbers()
    watcher = weakref.ref(x)
    tw.jit(copy.fn)[(1,)](offer(x), numbers(), 50)
    del x
    gc.collect()
    assert watcher() is None


def tuned(kernel, key, **settings):
    return tw.autotune([tw.Config({"BLOCK": 64}), tw.Config({"BLOCK": 32})], key, cache_results=False, **settings)(
        kernel
    )


@OFFERS
def test_tuning_leaves_no_trace(offer):
    x, total, kernel = numbers(), numbers(), tuned(add_into, ["pair"])
    kernel[lambda args: (tw.cdiv(50, args["BLOCK"]),)]((offer(x), offer(total)), 50)
    assert np.array_equal(total, 2 * x) and len(kernel.configs_timings) == 2
    kernel[(2,)]((torch.from_numpy(x), torch.from_numpy(total)), 50)
    assert len(kernel.cache) == 1


def test_grids_and_heuristics_see_the_callers_kind_of_array():
    kernel = tuned(tw.heuristics({"n": lambda args: args["out"].size})(copy), [])
    x, out = frozen(numbers()), np.zeros(50, np.float32)
    kernel[lambda args: (tw.cdiv(args["out"].size, args["BLOCK"]),)](x, out)
    assert np.array_equal(out, x)


@pytest.mark.parametrize("settings", [{}, {"reset_to_zero": ["out"]}, {"restore_value": ["out"]}])
def test_tuning_never_writes_a_read_only_array(settings):
    out = frozen(numbers() + 1)
    with pytest.raises(ValueError, match="`out`.*read-only"):
        tuned(copy, [], **settings)[(2,)](numbers(), out, 50)
    assert np.array_equal(out, numbers() + 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpus_array_is_never_taken_for_the_hosts():
    interface = {"shape": (4,), "typestr": "<f4", "data": (4096, False), "version": 3}
    with pytest.raises(ValueError, match="`x`.*PyTorch sees none"):
        copy[(1,)](types.SimpleNamespace(__cuda_array_interface__=interface), numbers(), 4)


def on_stream(tensor, stream, read_only=False):
    interface = tensor.__cuda_array_interface__ | {"version": 3, "stream": stream.cuda_stream}
    return types.SimpleNamespace(__cuda_array_interface__=interface | {"data": (tensor.data_ptr(), read_only)})


@needs_cuda
@pytest.mark.parametrize("shared", [True, False])
def test_a_launch_comes_between_the_work_on_its_arrays_streams(shared):
    x, out = torch.zeros(2, 50, device="cuda")
    producer = torch.cuda.Stream()
    consumer = producer if shared else torch.cuda.Stream()
    for value in range(1, 4):
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(50_000_000)
            x.fill_(value)
        copy[(1,)](on_stream(x, producer, read_only=True), on_stream(out, consumer), 50)
        with torch.cuda.stream(consumer):
            assert out.tolist() == [value] * 50
    with pytest.raises(ValueError, match="read-only"):
        copy[(1,)](x, on_stream(out, consumer, read_only=True), 50)
