"""The executor on a few lines of PTX: what it refuses, how lanes part and meet, and results that the manual gives."""

import struct

import numpy as np
import pytest

from tilewright.compiler.evaluate.memory import Buffer, Memory
from tilewright.compiler.ir import ExecutionError

from .machine import Executable, Shape
from .parser import Unsupported

_KERNEL = """
.version 8.4
.target sm_90a
.extern .shared .align 16 .b8 buffer[];
.visible .entry kernel(.param .u64 out)
{
    .reg .pred p; .reg .b16 h; .reg .b32 thread, own, x, y; .reg .b64 at;
    mov.u32 thread, %tid.x; mov.u32 own, buffer; mad.lo.u32 own, thread, 4, own;
    ld.param.u64 at, [out]; mad.wide.u32 at, thread, 4, at;
    BODY
    st.global.b32 [at], x;
    ret;
}
"""


def each_threads_x(body, threads=32, blocks=1, **launch):
    out = np.zeros(threads, "u4")
    memory = Memory([Buffer("out", out.ctypes.data, out.nbytes)])
    executable = Executable(_KERNEL.replace("BODY", body))
    executable.launch(Shape((blocks, 1, 1), threads, 1024, **launch), [struct.pack("Q", out.ctypes.data)], memory)
    return out.tolist()


@pytest.mark.parametrize(
    "text", ["dp4a.u32.u32 x, x, x, x;", "add.rz.f32 x, x, x;", "add.cc.u32 x, x, x;", "bar.warp.sync 15;"]
)
def test_what_has_no_model_is_refused_even_where_it_is_never_reached(text):
    with pytest.raises(Unsupported, match="line 10.*no model"):
        each_threads_x(f"ret; {text}")


@pytest.mark.parametrize(
    "text, wanted",
    [
        ("prmt.b32 x, 0x33221180, 0x77665544, 0x8514;", 0xFF551144),
        ("bfe.s32 x, 0x00000A50, 8, 4;", 0xFFFFFFFA),
        ("bfi.b32 x, 0xFF, 0x12345678, 28, 8;", 0xF2345678),
        ("shr.s32 x, -8, 40;", 0xFFFFFFFF),
        ("shf.r.wrap.b32 x, 0x89ABCDEF, 0x01234567, 36;", 0x789ABCDE),
        ("lop3.b32 x, 0xF0, 0xCC, 0xAA, 0x1E;", 0x1E),
        ("mul.hi.s32 x, -2, 0x40000001;", 0xFFFFFFFF),
        ("min.relu.s32 x, -7, 2;", 0),
        ("div.s32 x, -7, 2;", 0xFFFFFFFD),
        ("cvt.rzi.s32.f32 x, 0f7F800000;", 0x7FFFFFFF),
        ("cvt.rn.f16x2.f32 x, 1.0, -2.0;", 0x3C00C000),
        ("cvt.rn.satfinite.e4m3x2.f32 h, 1000.0, 1.0; cvt.u32.u16 x, h;", 0x7E38),
        ("mov.b16 h, 0x4000; sub.rn.f32.f16 x, h, 0f3F800000; fma.rn.f32.bf16 x, h, h, x;", 0x40A00000),
        ("min.f32 x, 0f00000000, 0f80000000;", 0x80000000),
    ],
)
def test_an_instruction_gives_what_the_manual_says(text, wanted):
    assert each_threads_x(text) == [wanted] * 32


def test_lanes_that_part_meet_again_before_a_shuffle():
    """Each loops as often as its number says, and the odd ones then go by a block that is out of line."""
    body = """
        mov.u32 x, 0; mov.u32 y, 0;
        again: add.u32 x, x, y; setp.lt.u32 p, y, thread; add.u32 y, y, 1; @p bra again;
        and.b32 y, thread, 1; setp.eq.u32 p, y, 1; @p bra aside;
        back: shfl.sync.bfly.b32 x, x, 1, 31, -1; bra done;
        aside: add.u32 x, x, 1000; bra back;
        done:
    """
    assert each_threads_x(body) == [sum(range((n ^ 1) + 1)) + 1000 * (1 - n % 2) for n in range(32)]


_EXCHANGE = "st.shared.b32 [own], thread; {} xor.b32 y, own, {}; ld.shared.b32 x, [y];"


def test_threads_exchange_words_across_a_barrier():
    assert each_threads_x(_EXCHANGE.format("bar.warp.sync -1;", 4)) == [n ^ 1 for n in range(32)]
    assert each_threads_x(_EXCHANGE.format("bar.sync 0;", 128), 64) == [n ^ 32 for n in range(64)]


@pytest.mark.parametrize(
    "body, message",
    [
        (_EXCHANGE.format("", 4), "another lane"),
        (_EXCHANGE.format("bar.warp.sync -1;", 128), "race"),
        ("setp.lt.u32 p, thread, 7; @p bar.sync 0;", "only some lanes"),
        ("bar.sync 1, 96;", "deadlock"),
        ("again: ld.volatile.global.b32 x, [at]; setp.eq.u32 p, x, 0; @p bra again;", "does not end"),
        ("ld.global.b32 x, [at+4];", "outside every tensor"),
        ("ld.shared.v2.b32 {x, y}, [own];", "not aligned"),
    ],
)
def test_a_fault_is_an_error(body, message):
    with pytest.raises(ExecutionError, match=message):
        each_threads_x(body, 64)


_MEET = "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"
_FROM_THE_OTHER_BLOCK = """
    mov.u32 y, %cluster_ctarank; mad.lo.u32 x, y, 100, thread; st.shared.b32 [own], x;
    setp.eq.u32 p, y, 1; {}
    mapa.shared::cluster.u32 y, own, 1; @!p ld.shared::cluster.b32 x, [y]; {} @p ret;
"""


def test_a_block_loads_from_another_of_its_cluster():
    assert each_threads_x(_FROM_THE_OTHER_BLOCK.format(_MEET, _MEET), blocks=2, cluster=2) == list(range(100, 132))


@pytest.mark.parametrize(
    "before, after, message",
    [
        (_MEET.replace("release", "relaxed"), _MEET, "race"),
        (_MEET, "", "has exited|may still load"),
        (_MEET, _MEET.replace("release", "relaxed"), "may still load"),
        ("barrier.cluster.arrive;" + _MEET, _MEET, "arrives again"),
    ],
)
def test_a_fault_in_a_cluster_is_an_error(before, after, message):
    with pytest.raises(ExecutionError, match=message):
        each_threads_x(_FROM_THE_OTHER_BLOCK.format(before, after), blocks=2, cluster=2)


@pytest.mark.parametrize(
    "body, message",
    [
        ("ld.global.b32 x, [at]; griddepcontrol.wait;", "accessed before"),
        ("griddepcontrol.launch_dependents; griddepcontrol.wait;", "next kernel may start"),
        ("griddepcontrol.wait; ld.global.nc.b32 x, [at];", "read-only cache"),
        ("ret;", "ends with no griddepcontrol.wait"),
    ],
)
def test_a_kernel_that_starts_early_must_wait(body, message):
    each_threads_x(body)  # which is no fault in a launch of the usual kind
    with pytest.raises(ExecutionError, match=message):
        each_threads_x(body, starts_early=True)
