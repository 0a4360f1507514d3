"""`atomic_load`, `atomic_store` and `atomic_poll`."""

import time

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def copy_atomically(sources: tl.const, sinks, n):
    at = tl.arange(0, 32)
    for k in tl.static_range(len(sources)):
        tl.atomic_store(sinks[k] + at, tl.atomic_load(sources[k] + at, at < n), at % 2 == 0)
        (sinks[k] + 1).atomic_store((sources[k] + 5).atomic_load(sem="relaxed", scope="sys"), sem="relaxed")


def test_every_width_is_copied_and_its_neighbours_are_kept(tw_target):
    dtypes, at = (torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64), torch.arange(32)
    sources = tuple((at % 7 - 3).to(tw_target.device, dtype) for dtype in dtypes)
    sinks = tuple(torch.ones_like(source) for source in sources)
    copy_atomically[(1,)](sources, sinks, 20)
    wanted = torch.where(at % 2 == 0, (at % 7 - 3) * (at < 20), 1)
    wanted[1] = 2
    assert [sink.tolist() for sink in sinks] == [wanted.to(dtype).tolist() for dtype in dtypes]


@tw.jit
def relay(rows, flags):
    """Each program waits for the row of the one before it, and writes the next."""
    me, at, two = tl.program_id(0), tl.arange(0, 256), tl.arange(0, 2)
    if me > 0:
        tl.atomic_poll(flags + 2 * (me - 1) + two, me + two)
    tl.store(rows + (me + 1) * 256 + at, tl.load(rows + me * 256 + 255 - at) + me)
    tl.atomic_store(flags + 2 * me + two, me + 1 + two)


def test_a_poll_sees_what_was_written_before_the_store(tw_target):
    rows = torch.arange(256, device=tw_target.device).repeat(5, 1)
    with tw.checking(races=tw_target.simulated):
        relay[(4,)](rows, torch.zeros(8, dtype=torch.int16, device=tw_target.device))
    assert rows[4].tolist() == list(range(6, 262))


@tw.jit
def poll_for_one(flags, out, TIMEOUT: tl.constexpr):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.atomic_poll(flags + at, 1, timeout_ns=TIMEOUT))
    tl.store(out + 4, flags.atomic_poll(1, timeout_ns=TIMEOUT))


@pytest.mark.parametrize("timeout", [0, 50_000_000])
def test_a_poll_gives_up_in_time(tw_target, timeout):
    flags = torch.tensor([0, 1, 2, 1], device=tw_target.device)
    out = torch.ones(5, dtype=torch.bool, device=tw_target.device)
    if timeout and tw_target.name in ("pvc", "bmg"):
        with pytest.raises(tw.CompilationError, match="needs a clock"):
            poll_for_one[(1,)](flags, out, timeout)
        return
    poll_for_one.warmup(flags, out, timeout)
    start = time.monotonic_ns()
    poll_for_one[(1,)](flags, out, timeout)
    assert out.tolist() == [False, True, False, True, False]
    assert time.monotonic_ns() - start >= 2 * timeout


@pytest.mark.parametrize(
    ("target", "stage", "wanted"),
    [
        ("sm_90a", "ptx", ["ld.acquire.gpu.global.b8", "st.release.gpu.global.b8", "ld.relaxed.sys", "st.relaxed.gpu"]),
        ("gfx942", "llir", ['syncscope("agent") acquire, align 1', 'syncscope("agent") release, align 1']),
    ],
)
def test_the_order_and_scope_reach_the_instructions(target, stage, wanted):
    text = copy_atomically.compile((torch.int8,), (torch.int8,), 20, target=target).asm[stage]
    assert [part for part in wanted if part not in text] == []
