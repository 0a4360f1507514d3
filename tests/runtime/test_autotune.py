"""Autotuning and heuristics."""

import itertools
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
import tilewright.language as tl
from tilewright.runtime import cache
from tilewright.runtime.autotuning import scratch_copies, workers
from tilewright.runtime.build import Build
from tilewright.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.usefixtures("cache_dir")
CONFIGS = [tw.Config({"BLOCK": block}) for block in (16, 32, 64)]

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows cannot fork")


def grid(meta):
    return (tw.cdiv(meta["n"], meta["BLOCK"]),)


def accumulate(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(out_ptr + at, at < n) + tl.load(x_ptr + at, at < n), at < n)


def tuned(fn=accumulate, configs=CONFIGS, key=("n",), **settings):
    return tw.autotune(configs, key, **settings)(tw.jit(fn))


def scripted(*times):
    """A `do_bench` that runs each candidate twice and reports these times in turn."""
    supply = itertools.cycle(times)
    return lambda call, quantiles: (call(), call(), [next(supply)] * 3)[2]


@pytest.mark.parametrize("settings", [{}, {"do_bench": scripted(2, 1)}], ids=["own timer", "user's timer"])
def test_an_in_place_kernel_changes_its_data_once(tw_target, settings):
    storage = torch.arange(120.0, device=tw_target.device)
    expected = storage.clone()
    expected[10:110] *= 2
    # The kernel reaches far past the one element that it is given.
    tuned(configs=CONFIGS[:2], **settings)[grid](storage[10:], storage[10:11], 100)
    assert torch.equal(storage, expected)


def test_threads_tune_at_once_on_rows_of_one_tensor():
    kernel, data = tuned(), torch.ones(4, 50, device=tw.runtime.driver.active.get_active_torch_device())
    other = tuned(configs=CONFIGS[:2])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: (kernel, other)[row % 2][grid](data[row], data[row], 50), range(4)))
    assert (data == 2).all() and len(kernel.cache) == len(other.cache) == 1


def test_the_fastest_is_kept_for_each_key_and_dtype():
    kernel = tuned(do_bench=scripted(3, 1, 2, 3, 2, 1, 1, 2, 3))
    for n, dtype, block in 2 * [(50, torch.float32, 32), (40, torch.float32, 64), (50, torch.int32, 16)]:
        out = torch.zeros(n, dtype=dtype)
        kernel[grid](torch.ones_like(out), out, n=n)
        assert kernel.best_config.kwargs == {"BLOCK": block} and (out == 1).all()
    assert len(kernel.cache) == 3


def test_real_timing_finds_a_far_faster_candidate():
    def spin(out_ptr, ITERATIONS: tl.constexpr):
        for _ in range(ITERATIONS):
            tl.atomic_add(out_ptr, 1)

    out = torch.zeros(1, dtype=torch.int32, device=tw.runtime.driver.active.get_active_torch_device())
    tuned(spin, [tw.Config({"ITERATIONS": iterations}) for iterations in (1_000_000, 2, 500_000)], [])[(1,)](out)
    assert out.item() == 2


@pytest.mark.parametrize("remember", [True, False])
def test_results_are_remembered_on_disk(remember):
    blocks = []
    for timer in (scripted(3, 1, 2), scripted(1, 2, 3)):
        kernel = tuned(do_bench=timer, **({} if remember else {"cache_results": False}))
        kernel[grid](torch.ones(50), torch.ones(50), 50)
        blocks.append(kernel.best_config.kwargs["BLOCK"])
    assert blocks == [32, 32 if remember else 16] and cache.usage().tunings == remember


def test_hooks_surround_each_trial_and_reset_to_zero_precedes_the_launch():
    events, x = [], torch.ones(20)
    configs = [tw.Config({"BLOCK": b}, pre_hook=lambda args: events.append(args["BLOCK"])) for b in (16, 32)]
    tuned(
        configs=configs,
        pre_hook=lambda args, reset_only=False: events.append("reset" if reset_only else "before"),
        post_hook=lambda args, exception: events.append((args["out_ptr"].sum().item(), exception)),
        do_bench=scripted(2, 1),
    )[grid](x, torch.ones(20), 20)
    assert events == [*[16, "before", (40, None)] * 2, *[32, "before", (40, None)] * 2, "reset", 32]
    out = torch.full((20,), 9.0)
    tuned(reset_to_zero=["out_ptr"])[grid](x, out, 20)
    assert torch.equal(out, x)


def test_a_failed_trial_loses_nothing():
    def interrupt(call, quantiles):
        call()
        raise KeyboardInterrupt

    out = torch.ones(20)
    with pytest.raises(KeyboardInterrupt):
        tuned(do_bench=interrupt)[grid](out, out, 20)
    assert (out == 1).all()


def test_stores_through_a_table_need_restore_value():
    def bump(table_ptr, data_ptr, BLOCK: tl.constexpr):
        pointer = tl.load(table_ptr).to(data_ptr.dtype)
        tl.store(pointer, tl.load(pointer) + 1)

    data = torch.zeros(1)
    table = torch.tensor([data.data_ptr()])
    with pytest.warns(UserWarning, match="restore_value"):
        tuned(bump, key=[])[(1,)](table, data)
    kernel = tuned(bump, key=[], restore_value=["data_ptr"], do_bench=scripted(3, 2, 1))
    with pytest.warns(UserWarning, match="tuned in place"):
        kernel[(1,)](table, data)
    assert data.item() == 2 and kernel.best_config is CONFIGS[2]


def test_reset_to_zero_does_not_let_trials_store_through_a_table():
    def bump(table_ptr, count_ptr, BLOCK: tl.constexpr):
        tl.atomic_add(tl.load(table_ptr).to(count_ptr.dtype), 1)
        tl.atomic_add(count_ptr, 1)

    data, count = torch.zeros(1), torch.ones(1)
    with pytest.warns(UserWarning, match="not tuned") as caught:
        tuned(bump, key=[], reset_to_zero=["count_ptr"])[(1,)](torch.tensor([data.data_ptr()]), count)
    assert data.item() == count.item() == 1 and caught[0].filename == __file__


def test_a_tensor_from_a_heuristic_is_written_once():
    out = torch.zeros(20)
    kernel = tw.autotune(CONFIGS, ["n"])(tw.heuristics({"out_ptr": lambda args: out})(tw.jit(accumulate)))
    with pytest.warns(UserWarning, match="not tuned"):
        kernel[grid](torch.ones(20), n=20)
    assert (out == 1).all()


@pytest.mark.parametrize("refuser", ["allocator", "system"])
def test_with_no_memory_for_copies_the_first_candidate_runs(monkeypatch, refuser):
    if refuser == "allocator":
        monkeypatch.setattr(torch.Tensor, "clone", lambda x: torch.empty(1 << 60, dtype=torch.uint8))
    else:
        monkeypatch.setattr(scratch_copies, "free_host_bytes", lambda: 10)
    kernel, x = tuned(), torch.ones(20)
    with pytest.warns(UserWarning, match="no memory"):
        kernel[grid](x, x, 20)
    assert (x == 2).all() and kernel.best_config is CONFIGS[0]


@pytest.mark.parametrize("settings", [{}, {"restore_value": ["out_ptr"]}, {"reset_to_zero": ["out_ptr"]}])
def test_a_users_timer_sees_only_the_kernel(settings):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    def timer(call, quantiles):
        with Watch():
            call(), call()
        return 1.0

    seen, out = [], torch.zeros(20)
    tuned(do_bench=timer, **settings)[grid](torch.ones(20), out, 20)
    assert not seen and (out == 1).all()


@pytest.mark.parametrize("alias", [False, True])
def test_a_users_timer_never_runs_a_counter_out_of_bounds(alias):
    def append(read_ptr, count_ptr, out_ptr, ALIAS: tl.constexpr, BLOCK: tl.constexpr):
        at = 0
        for _ in range(2):
            at = tl.load(read_ptr if ALIAS else count_ptr)
            tl.store(count_ptr, at + 1)
        tl.store(out_ptr + at, 1.0)

    count, out = torch.zeros(1, dtype=torch.int32), torch.zeros(2)
    with tw.target("interpreter"):  # which checks bounds
        tuned(append, key=[], do_bench=scripted(1))[(1,)](count, count, out, alias)
    assert count.item() == 2 and out.tolist() == [0, 1]


@needs_fork
def test_a_child_forked_during_a_search_can_tune():
    parent, searching, forked = os.getpid(), threading.Event(), threading.Event()

    def timer(call, quantiles):
        if os.getpid() == parent:
            searching.set()
            forked.wait(60)
        return 1.0

    kernel = tuned(do_bench=timer)
    launch = {"target": kernel[grid], "args": (torch.ones(20), torch.ones(20), 20)}
    thread, child = threading.Thread(**launch), multiprocessing.get_context("fork").Process(**launch)
    thread.start()
    assert searching.wait(60)
    child.start()
    forked.set()
    thread.join()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "settings, meant",
    [
        ({"key": ["N"]}, "n"),
        ({"key": ["nn"]}, "n"),
        ({"key": ["n", "outptr"]}, "out_ptr"),
        ({"key": ["N"], "configs": CONFIGS[:1]}, "n"),
        ({"reset_to_zero": ["out_prt"]}, "out_ptr"),
        ({"restore_value": "out_prt", "configs": CONFIGS[:1]}, "out_ptr"),
        ({"restore_values": ["out_ptr"]}, "restore_value"),
        ({"keys": ["n"]}, "key"),
        ({"prune_configs_by": {"topk": 1}}, "top_k"),
        ({"configs": [CONFIGS[0], tw.Config({"BLOK": 16})]}, "BLOCK"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(settings, meant):
    with pytest.raises((ValueError, TypeError), match=f"did you mean `{meant}`"):
        tuned(**settings)[grid](torch.ones(20), torch.ones(20), 20)


def test_a_misspelt_option_of_a_config_gets_a_suggestion():
    with pytest.raises(TypeError, match="did you mean `num_warps`"):
        tw.Config({}, num_warp=4)


@pytest.mark.parametrize("stale", ["NC", "BT", "H", "USE_GK"])
def test_a_key_that_outlived_its_parameter_only_warns(stale):
    def fill(h, T, BC: tl.constexpr, USE_G: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(h, T)

    x = torch.zeros(1)
    with pytest.warns(UserWarning, match=f"`{stale}`.*no effect"):
        tuned(fill, CONFIGS[:1], [stale])[(1,)](x, 3, 16, True)
    assert x.item() == 3


def test_pruning():
    timed = []
    rules = {
        "early_config_prune": lambda configs, args, **kwargs: [c for c in configs if c.kwargs["BLOCK"] <= kwargs["n"]],
        "perf_model": lambda BLOCK, num_warps, **rest: -BLOCK,
        "top_k": 2,
    }
    configs = [tw.Config({"BLOCK": b}, pre_hook=lambda args: timed.append(args["BLOCK"])) for b in (8, 16, 32, 64)]
    kernel, x = tuned(configs=configs, prune_configs_by=rules), torch.ones(40)
    kernel[grid](x, x, n=40)
    assert set(timed) == {16, 32}
    with pytest.raises(tw.runtime.errors.AutotunerError, match="early_config_prune"):
        kernel[grid](x, x, n=4)


def test_candidates_that_do_not_fit_are_skipped(tw_target, monkeypatch):
    def compile_small(build, compile=Build.compile):
        if build.options.num_warps > 4:
            raise tw.OutOfResources(8, 4, "warps")
        return compile(build)

    monkeypatch.setattr(Build, "compile", compile_small)
    unfit = [tw.Config({"BLOCK": 16}, num_warps=8), tw.Config({"BLOCK": 128})]
    kernel, x = tuned(configs=[*unfit, CONFIGS[1]]), torch.ones(40, device=tw_target.device)
    assert len(kernel.warmup(x, x, 40, grid=grid)) == 1
    kernel[grid](x, x, 40)
    assert kernel.best_config is CONFIGS[1] and (x == 2).all()
    with pytest.raises((tw.OutOfResources, tw.CompilationError), match="None of the 2 configurations"):
        tuned(configs=unfit)[grid](x, x, 40)


def test_mistakes_are_reported():
    x = torch.ones(20)
    with pytest.raises(ValueError, match="set BLOCK, so a launch must not pass it"):
        tuned()[grid](x, x, 20, BLOCK=16)
    with pytest.raises(ValueError, match="`output`"):
        tuned(restore_value=["output"])[grid](x, x, 20)
    with pytest.raises(tw.CompilationError):
        tuned(configs=[CONFIGS[0], tw.Config({"BLOCK": "wide"})])[grid](x, x, 20)
    with pytest.raises(TypeError, match="above @tw.jit"):
        tw.autotune(CONFIGS, ["n"])(accumulate)


def test_heuristics_on_either_side_of_an_autotuner(tw_target):
    @tw.heuristics({"n": lambda args: args["x_ptr"].numel()})
    @tw.autotune(CONFIGS[:2], key=["n"])
    @tw.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    @tw.jit
    def double(x_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mask = None if EVEN else at < n
        tl.store(x_ptr + at, tl.load(x_ptr + at, mask) * 2, mask)

    x = torch.ones(64, device=tw_target.device)
    double[grid](x)
    double[grid](x[:50])
    assert x.tolist() == [4] * 50 + [2] * 14
    assert double.compile(x, target="interpreter").constants == {"BLOCK": 16, "EVEN": True}


def test_a_hook_may_set_a_descriptors_block():
    def increment(data, n, BLOCK: tl.constexpr):
        start = tl.program_id(0) * BLOCK
        data.store([start], data.load([start]) + tl.full([BLOCK], 1, tl.float32))

    def set_block(args):
        args["data"].block_shape = [args["BLOCK"]]

    x, configs = torch.zeros(40), [tw.Config({"BLOCK": block}, pre_hook=set_block) for block in (16, 32)]
    tuned(increment, configs, do_bench=scripted(1, 2))[grid](TensorDescriptor.from_tensor(x, [4]), 40)
    assert (x == 1).all()


def test_a_subclass_sees_each_launch_in_run():
    class Counting(tw.runtime.Autotuner):
        def run(self, *args, **kwargs):
            grids.append(kwargs["grid"])
            return super().run(*args, **kwargs)

    grids, x, kernel = [], torch.ones(20), tw.jit(accumulate)
    Counting(kernel, kernel.arg_names, CONFIGS[:1], ["n"], None, None)[grid](x, x, 20)
    assert grids == [grid] and (x == 2).all()


@needs_fork
@pytest.mark.parametrize("fate", ["works", "dies", "hangs"])
def test_other_processes_compile_and_may_fail(monkeypatch, fate):
    parent, compiled_here = os.getpid(), []

    def compile_somewhere(build, compile=Build.compile):
        if os.getpid() != parent and fate != "works":
            os._exit(1) if fate == "dies" else os.read(os.pipe()[0], 1)
        compiled_here.append(build)
        return compile(build)

    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "2")
    monkeypatch.setattr(Build, "compile", compile_somewhere)
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.2 if fate == "hangs" else 60)
    x = torch.ones(20)
    tuned()[grid](x, x, 20)
    assert (x == 2).all() and len(compiled_here) == (0 if fate == "works" else 3)


def test_a_script_with_no_main_guard_runs_once_and_shows_progress(python, tmp_path):
    (tmp_path / "main.py").write_text(
        "import torch, tilewright as tw, tilewright.language as tl\n"
        "print('start')\n"
        "@tw.autotune([tw.Config({'N': n}) for n in (1, 2, 4)], [])\n"
        "@tw.jit\n"
        "def bump(x_ptr, N: tl.constexpr):\n"
        "    tl.store(x_ptr + tl.arange(0, N) * 0, tl.load(x_ptr) + 1)\n"
        "x = torch.zeros(1)\n"
        "bump[(1,)](x)\n"
        "print(x.item())\n"
    )
    ((out, err),) = python("main.py", TILEWRIGHT_PRINT_AUTOTUNING="1", TILEWRIGHT_COMPILE_WORKERS="2")
    assert out == "start\n1.0\n" and "timed 3/3" in err
    assert ("bump: compiled 3/3" in err) == hasattr(os, "fork")  # or else each is compiled as it is timed
