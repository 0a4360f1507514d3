"""Arguments, grids and options. Each launch is made twice where the first and later ones take different paths."""

import collections
import copy
import dataclasses
import math
import threading

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.runtime import hooks
from tilewright.tools.tensor_descriptor import TensorDescriptor

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@tw.jit
def scale(x_ptr, out_ptr, n, factor=2.0, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) * factor, at < n)


@tw.jit
def put(out_ptr, value):
    tl.store(out_ptr, value)


def parameter(compiled, name):
    return next((p for p in compiled.function.parameters if p.name == name), None)


def test_arguments_bind_by_position_name_and_default(tw_target):
    x = torch.arange(40.0, device=tw_target.device)
    for _ in range(2):
        out = torch.zeros(3, 48, device=tw_target.device)
        scale[(3,)](x, out[0], 40)
        scale[lambda meta: (tw.cdiv(meta["n"], meta["BLOCK"]),)](n=40, out_ptr=out[1], x_ptr=x, factor=3.0)
        scale.run(x, out[2], 40, -1.0, 16, grid=[3, 1], warmup=False)
        assert torch.equal(out[:, :40], torch.stack([2 * x, 3 * x, -x])) and not out[:, 40:].any()


def test_specialisation_follows_each_launch():
    x, out = torch.arange(64, dtype=torch.int8), torch.zeros(64, dtype=torch.int8)
    for _ in range(2):
        for offset, n in [(0, 32), (8, 8), (4, 12), (2, 6), (1, 7), (0, 0), (0, -16), (0, 1)]:
            compiled = scale[(2,)](x[offset:], out.zero_(), n, 1)
            assert parameter(compiled, "x_ptr").divisor == math.gcd(offset, 16)
            described = parameter(compiled, "n")
            assert (
                described is None
                if n == 1
                else (described.divisor, described.non_negative) == (math.gcd(n, 16), n >= 0)
            )
            assert out.tolist() == [offset + i if i < n else 0 for i in range(64)]


def test_do_not_specialize():
    kernel = tw.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=[0])(scale.fn)
    x, out = torch.arange(32.0), torch.zeros(32)
    launches = [kernel[(1,)](x[offset:], out, n) for offset, n in [(0, 16), (1, 1), (2, -3), (3, 7)]]
    assert len(set(launches)) == 1 and torch.equal(out[:7], 2 * x[3:10])


def test_scalars_take_tritons_types():
    out = torch.zeros(1, dtype=torch.float64)
    cases = [
        (5, tl.int32),
        (2**31, tl.int64),
        (-(2**31), tl.int32),
        (2**63, tl.uint64),
        (True, tl.int1),
        (0.5, tl.float32),
    ]
    for value, dtype in 2 * [*cases, (np.int64(7), tl.int32), (np.float32(0.25), tl.float32)]:
        assert parameter(put[(1,)](out, value), "value").type is dtype
        assert out.item() == value
    put[(1,)](out, -1e300)
    assert out.item() == -math.inf


def test_annotations_fix_a_type(tw_target):
    @tw.jit
    def typed(out_ptr, wide: tl.int64, exact: "tl.float64", small: tl.uint8, real: tl.float32):
        tl.store(out_ptr, wide << 40)
        tl.store(out_ptr + 1, exact)
        tl.store(out_ptr + 2, small + small)
        tl.store(out_ptr + 3, real / 2)

    out = torch.zeros(4, dtype=torch.float64, device=tw_target.device)
    for _ in range(2):
        typed[(1,)](out, 3, 0.1, 200, 5)
        assert out.tolist() == [3 << 40, 0.1, 144, 2.5]
    with pytest.raises(OverflowError, match="`small`: 456 does not fit in uint8"):
        typed[(1,)](out, 3, 0.1, 456, 5)


def test_constants_that_compare_equal_compile_apart():
    @dataclasses.dataclass
    class Box:
        item: object

    @tw.jit
    def show(out_ptr, C: tl.constexpr, EXPECTED: tl.constexpr):
        tl.store(out_ptr, f"{C!r}" == EXPECTED[0])

    out = torch.zeros(1, dtype=torch.bool)
    for value in 2 * [1, 1.0, True, 0.0, False, (1,), (True,), Box(1), Box(1.0), math.nan]:
        show[(1,)](out.zero_(), value, [repr(value)])
        assert out.item(), value
    with tw.target("interpreter"):
        kernels = {put[(1,)](out, tl.constexpr(value)) for value in (1, 1.0, True, float("nan"), float("nan"))}
    assert len(kernels) == 4


def test_a_constexpr_slot_tells_types_apart_on_the_fast_path():
    @tw.jit
    def third(out_ptr, C: tl.constexpr):
        tl.store(out_ptr, isinstance(C, bool) * 2 + isinstance(C, float))

    out = torch.zeros(1, dtype=torch.int32)
    for value, expected in 2 * [(1, 0), (True, 2), (1.0, 1)]:
        third[(1,)](out, value)
        assert out.item() == expected


def test_tuples_none_and_functions(tw_target):
    Pair = collections.namedtuple("Pair", "data step")

    @tw.jit
    def negate(x):
        return -x

    @tw.jit
    def gather(out_ptr, pairs, bias_ptr, finish):
        total = tl.load(pairs[0].data + pairs[0].step) + tl.load(pairs[1].data + pairs[1].step)
        if bias_ptr is not None:
            total += tl.load(bias_ptr)
        tl.store(out_ptr, finish(total))

    x, out = torch.arange(10.0, 20.0, device=tw_target.device), torch.zeros(1, device=tw_target.device)
    for bias, expected in 2 * [(None, -24), (x, -34)]:
        gather[(1,)](out, (Pair(x, 1), Pair(x, 3)), bias, negate)
        assert out.item() == expected


def test_the_parts_of_a_tuple_are_specialised_like_any_argument():
    @tw.jit
    def pick(out_ptr, view):
        tl.store(out_ptr, tl.load(view[0] + view[1][0] * view[1][-1]))

    x, out = torch.arange(40.0), torch.zeros(1)
    views = [(x, (2, 16)), (x, (1, 16)), (x[3:], (2, 16)), (x.int(), (2, 16)), (x[20:], (-2, 3)), (x, (5,))]
    for data, index in 2 * views:
        pick[(1,)](out, (data, index))
        assert out.item() == data[0] + index[0] * index[-1]


def test_only_a_cpu_takes_elements_at_odd_addresses():
    x, out = torch.frombuffer(bytearray(129), dtype=torch.float32, offset=1).copy_(torch.arange(32.0)), torch.zeros(32)
    scale[(2,)](x, out, 32)
    assert torch.equal(out, 2 * x)
    with tw.target("interpreter"), pytest.raises(ValueError, match="`x_ptr`: its address is not a multiple"):
        scale[(2,)](x, out, 32)


def test_reinterpret_and_descriptors(tw_target):
    @tw.jit
    def copy_block(source, out_ptr):
        at = tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)
        tl.store(out_ptr + at, source.load([4, 0]))

    x = torch.arange(48.0, device=tw_target.device).view(6, 8)
    bits = torch.zeros(4, 8, dtype=torch.int32, device=tw_target.device)
    for columns, padding in 2 * [(5, "zero"), (3, "zero"), (1, "zero"), (5, "nan")]:
        source = TensorDescriptor.from_tensor(x[:, :columns], [4, 8], padding)
        copy_block[(1,)](source, tw.reinterpret(bits.zero_(), tl.float32))
        expected = torch.nn.functional.pad(x[4:, :columns], (0, 8 - columns, 0, 2), value=-1 if padding == "nan" else 0)
        assert torch.equal(bits.view(torch.float32).nan_to_num(-1), expected)


def test_pointers_from_a_table(tw_target):
    @tw.jit
    def follow(table_ptr, out_ptr):
        tl.store(out_ptr + tl.program_id(0), tl.load(tl.load(table_ptr + tl.program_id(0)).to(out_ptr.dtype)))

    others = [torch.full((1,), float(n), device=tw_target.device) for n in (5, 6)]
    out = torch.zeros(2, device=tw_target.device)
    follow[(2,)](torch.tensor([other.data_ptr() for other in others], device=tw_target.device), out)
    assert out.tolist() == [5, 6]


def test_a_kernel_may_be_an_attribute_of_a_class():
    class Layer:
        kernel = put

    out = torch.zeros(1)
    Layer().kernel[(1,)](out, 3.0)
    assert out.item() == 3


def test_parameters_may_have_any_name():
    @tw.jit
    def awkward(self, grid, type, int, num_warps: tl.constexpr, *, key):
        tl.store(self, grid + type + int + num_warps + key)

    out = torch.zeros(1)
    for _ in range(2):
        compiled = awkward[(1,)](self=out.zero_(), grid=2, type=3, int=4, num_warps=8, key=5)
        assert out.item() == 22 and compiled.metadata.num_warps == 8


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, tw.heuristics({}), tw.autotune([tw.Config({})], [])])
def test_compiling_a_kernel_with_a_parameter_called_target(wrap):
    @wrap
    @tw.jit
    def loss(self, target):
        tl.store(self, tl.load(target))

    out, labels = torch.zeros(1), torch.tensor([7])
    with tw.target("interpreter"):
        loss.warmup(self=out, target=labels, grid=(1,))
        assert loss.compile(out, target=labels).target.name == "interpreter"
    assert loss.compile(out, labels, target="interpreter").target.name == "interpreter"
    compiled = loss.compile_for("interpreter", self=out, target=labels)
    assert not out.any()
    compiled[(1,)](out, target=labels)
    assert out.item() == 7 and copy.deepcopy([loss]) == [loss]


def test_mistakes_around_compile_are_named():
    with pytest.raises(TypeError, match="target must be a name"):
        put.compile(torch.float32, 2, target=90)
    with pytest.raises(KeyError, match="no stage 'ttir'; it has block"):
        put.compile(torch.float32, 2, target="interpreter").asm["ttir"]
    with pytest.raises(tw.OutOfResources, match="on threads: it needs 2048, and may have 1024. Use a lower num_warps"):
        put.compile(torch.float32, 2, target="sm_90a", num_warps=64)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grid": 3}, TypeError, "must be a tuple"),
        ({"grid": None}, TypeError, "must be a tuple"),
        ({"grid": lambda meta: 3}, TypeError, "must be a tuple"),
        ({"grid": ()}, ValueError, "1 to 3 axes"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "1 to 3 axes"),
        ({"grid": (1.0,)}, TypeError, "must be integers"),
        ({"grid": (1, -1)}, ValueError, "negative"),
        ({"grid": (2**31,)}, ValueError, "axis 0 .* limit"),
        ({"grid": (2**21,) * 3}, ValueError, "9223372036854775808 programs"),
        ({"num_warps": 3}, ValueError, "power of 2"),
        ({"num_warps": [4]}, TypeError, "must be an integer"),
        ({"num_stages": -1}, ValueError, "num_stages"),
        ({"num_wraps": 4}, TypeError, "did you mean `num_warps`"),
        ({"x_ptr": np.zeros(4, complex)}, TypeError, "`x_ptr`.*no type for complex128"),
        ({"x_ptr": [1]}, TypeError, "`x_ptr`.*tuple"),
        ({"n": "4"}, TypeError, "`n`.*constexpr"),
        ({"n": 2**64}, OverflowError, "`n`"),
        ({"BLOCK": torch.tensor(4)}, TypeError, "`BLOCK`"),
        ({"x_ptr": torch.float32}, TypeError, "`x_ptr`.*compile"),
        ({"x_ptr": torch.zeros(4, dtype=torch.complex64)}, TypeError, "`x_ptr`.*complex64"),
        ({"x_ptr": torch.eye(2).to_sparse()}, TypeError, "`x_ptr`.*dense"),
        ({"x_ptr": torch.zeros(4, device="meta")}, ValueError, "`x_ptr` is on meta and `out_ptr` is on cpu"),
    ],
)
def test_bad_launches_say_what_is_wrong(change, error, message, warm):
    kernel, out = tw.jit(scale.fn), torch.zeros(4)
    arguments = {"grid": (1,), "x_ptr": torch.ones(4), "out_ptr": out, "n": 4}
    if warm:
        kernel[(1,)](torch.ones(4), torch.zeros(4), 4)
    arguments |= change
    with pytest.raises(error, match=message):
        kernel[arguments.pop("grid")](**arguments)
    assert not out.any()


def test_the_wrong_number_of_arguments():
    kernel, out = tw.jit(put.fn), torch.zeros(1)
    for _ in range(2):
        with pytest.raises(TypeError, match="put.*'value'"):
            kernel[(1,)](out)
        with pytest.raises(TypeError, match="put.*too many"):
            kernel[(1,)](out, 2, 3)
        kernel[(1,)](out, 2)


def test_an_empty_grid_does_nothing(tw_target):
    out = torch.zeros(1, device=tw_target.device)
    for grid in [(0,), (1,), (0,), (4, 0), (1, 2**40, 0)]:
        put[grid](out.zero_(), 3.0)
        assert out.item() == 3 * all(grid)


def test_other_vendors_options_are_accepted():
    out = torch.zeros(1)
    options = {"waves_per_eu": 2, "kpack": 2, "grf_mode": "256", "launch_pdl": True, "cluster_dims": [1, 1, 1]}
    for fusion in (True, False, True):
        compiled = put[(1,)](out, 3.0, enable_fp_fusion=fusion, **options)
        assert out.item() == 3 and compiled.metadata.enable_fp_fusion is fusion


def test_the_target_follows_the_context_and_the_environment(monkeypatch):
    def target():
        return put[(1,)](torch.zeros(1), 3.0).target.name

    monkeypatch.delenv("TILEWRIGHT_TARGET", raising=False)
    assert target() == target() == "cpu"
    monkeypatch.setenv("TILEWRIGHT_TARGET", "interpreter")
    assert target() == "interpreter"
    with tw.target("cpu"):
        assert target() == "cpu"
    monkeypatch.setenv("TILEWRIGHT_TARGET", "interpretr")
    with pytest.raises(ValueError, match="did you mean 'interpreter'"):
        target()


def test_a_compiled_kernel_needs_no_tensors_and_can_be_launched(tw_target):
    compiled = scale.compile(torch.float32, torch.float32, 32, target=tw_target.name, num_warps=2)
    compiled._init_handles()
    assert compiled.metadata.num_warps == 2 and compiled.metadata.shared >= 0 and compiled.n_regs > compiled.n_spills
    assert isinstance(compiled.binary, bytes) and all(isinstance(text, str) for text in compiled.asm.values())
    x, out = torch.arange(33.0, device=tw_target.device), torch.zeros(32, device=tw_target.device)
    assert scale.warmup(x, out, 32, grid=(1,), num_warps=2) is compiled and not out.any()
    assert compiled[(2, 1, 1)](x, out, 32, 2.0) is compiled and torch.equal(out, 2 * x[:32])
    compiled[(2, 1, 1)](x[1:], out, 32, 2.0, 16)
    assert torch.equal(out, 2 * x[1:])


def test_hooks_watch_or_take_over():
    out, seen = torch.zeros(1), []

    def elsewhere(launch, proceed):
        seen.append((launch.kernel, launch.grid, launch.arguments["value"]))
        with tw.target("interpreter"):
            launch.kernel[launch.grid](launch.arguments["out_ptr"], 7.0)

    put[(1,)](out, 3.0)
    with hooks.intercept(lambda launch, proceed: proceed()), hooks.intercept(elsewhere):
        put[(1,)](out, 4.0)
    assert seen == [(put, (1, 1, 1), 4.0)] and out.item() == 7
    put[(1,)](out, 5.0)
    assert len(seen) == 1 and out.item() == 5


def test_threads_share_one_compilation(tw_target):
    kernel, start, compiled = tw.jit(scale.fn), threading.Barrier(4), []
    x, out = torch.arange(32.0, device=tw_target.device), torch.zeros(4, 32, device=tw_target.device)

    def work(row):
        with tw.target(tw_target.name):
            start.wait()
            compiled.extend(kernel[(2,)](x, out[row], 32, float(row)) for _ in range(5))

    threads = [threading.Thread(target=work, args=(row,)) for row in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(compiled) == 20 and len(set(compiled)) == 1
    assert torch.equal(out, torch.arange(4.0, device=tw_target.device)[:, None] * x)


def test_the_driver_describes_where_launches_go(tw_target):
    active = tw.runtime.driver.active
    assert active.get_active_torch_device().type == active.get_current_target().backend == tw_target.device.type
    assert active.utils.get_device_properties(active.get_current_device())["multiprocessor_count"] >= 1


def test_the_debug_knob_turns_assertions_on(monkeypatch):
    def refuse(out_ptr):
        tl.device_assert(tl.load(out_ptr) > 0, "not positive")

    monkeypatch.setenv("TILEWRIGHT_DEBUG", "")
    with tw.target("interpreter"):
        tw.jit(refuse)[(1,)](torch.zeros(1))
        tw.knobs.runtime.debug = True
        with pytest.raises(tw.ExecutionError, match="not positive"):
            tw.jit(refuse)[(1,)](torch.zeros(1))


def test_sizes():
    assert [tw.next_power_of_2(n) for n in (0, 1, 2, 3, 1024, 1025, np.int64(5))] == [0, 1, 2, 4, 1024, 2048, 8]
    assert [tw.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]


@needs_cuda
def test_host_tensors_beside_a_gpus():
    x, out = torch.ones(16), torch.zeros(16, device="cuda")
    scale[(1,)](x.pin_memory(), out, 16)
    assert (out == 2).all()
    with pytest.raises(ValueError, match="`out_ptr` is on cuda:0 and `x_ptr` is on cpu"):
        scale[(1,)](x, out, 16)
    with tw.target("gfx942"), pytest.raises(ValueError, match="gfx942 cannot run on cuda:0"):
        scale[(1,)](out, out, 16)


@pytest.mark.parametrize("grid", [(1,), lambda args: (tw.cdiv(args["n"], args["BLOCK"]),)])
def test_a_warm_launch_words_mistakes_as_a_cold_one_does(grid):
    x, warm = torch.zeros(16), tw.jit(scale.fn)
    warm[grid](x, x, 16)
    mistakes = [
        ((x, x), {"nn": 16}, "no parameter or launch option `nn`; did you mean `n`"),
        ((x, x, 16), {"BLOK": 16}, "did you mean `BLOCK`"),
        ((x, x), {}, "in the launch of scale.*missing a required argument: 'n'"),
        ((x,), {"n": 16}, "in the launch of scale.*missing a required argument: 'out_ptr'"),
    ]
    for args, kwargs, message in mistakes:
        for kernel in (tw.jit(scale.fn), warm):
            with pytest.raises(TypeError, match=message):
                kernel[grid](*args, **kwargs)


def test_a_misspelt_setting_of_a_kernel_gets_a_suggestion():
    with pytest.raises(TypeError, match="jit has no keyword `do_not_specialise`; did you mean `do_not_specialize`"):
        tw.jit(do_not_specialise=["n"])
