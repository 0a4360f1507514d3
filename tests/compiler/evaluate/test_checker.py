"""Each mistake that the checker knows is planted, beside the nearest kernel that is right."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@pytest.fixture(autouse=True)
def checked(tw_target):
    if not tw_target.simulated:
        pytest.skip("only the interpreter and the simulators check")


def report(launch, *args, **kwargs):
    with pytest.raises(tw.ExecutionError) as caught:
        launch(*args, **kwargs)
    return str(caught.value)


def mentions(text, *parts):
    return [part for part in parts if part not in text] == [] and __file__ in text


@tw.jit(do_not_specialize=["start", "step"], do_not_specialize_on_alignment=["x", "out"])
def copy(x, out, start, step):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    values = tl.load(x + (start + i * step))
    tl.store(out + i, values)


def test_an_overrun_is_caught_even_where_it_lands_in_another_argument():
    both = torch.arange(64.0)
    text = report(copy[(2,)], both[:27], both[27:], 0, 1)
    assert mentions(text, "out-of-bounds", "program (1, 0, 0)", "index [11]", "element 27 of `x`", "values = tl.load")
    both[31] = 31
    text = report(copy[(2,)], torch.ones(32), both[:31], 0, 1)
    assert mentions(text, "element 31 of `out`", "index [15]", "tl.store(out")
    assert both[31] == 31


def test_a_view_is_its_own_elements_and_no_others():
    matrix, out = torch.arange(256.0).reshape(16, 16), torch.empty(16)
    copy[(1,)](matrix[:, 3], out, 0, 16)
    assert torch.equal(out, matrix[:, 3])
    assert mentions(
        report(copy[(1,)], matrix[:, :10], out, 0, 1), "element 10 of `x`", "strides (16, 1)", "views=False"
    )
    copy[(1,)](matrix[2].expand(5, 16), out, 0, 1)
    copy[(1,)](matrix.T, out, 7, 3)
    copy[(1,)](matrix.flatten().unfold(0, 4, 2), out, 0, 1)
    with tw.checking(views=False):
        copy[(1,)](matrix[:, :10], out, 0, 1)
        assert mentions(report(copy[(1,)], matrix[15], out, 1, 1), "element 16 of `x`")
    assert not mentions(report(copy[(1,)], matrix[15], out, 1, 1), "views=False")
    assert mentions(report(copy[(1,)], torch.empty(0), out, 0, 1), "element 0 of `x`")


@tw.jit
def look_back(x, out):
    i = tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i - 1))


def test_a_pointer_may_walk_back_from_a_view_but_not_out_of_its_storage_or_into_another_argument():
    x, out = torch.arange(32.0), torch.empty(16)
    copy[(1,)](x[30:], out, 0, -2)
    assert torch.equal(out, x[::2].flip(0))
    assert mentions(report(copy[(1,)], x[28:], out, 0, -2), "element -30 of `x`", "index [15]")
    assert mentions(report(look_back[(1,)], x[16:], x[:16]), "element -1 of `x`", "index [0]")
    copy[(1,)](x[5], out, 0, 1)  # one element stands for a place in the storage
    assert torch.equal(out, x[5:21])


@tw.jit
def through_table(table, out, skew):
    i = tl.arange(0, 16)
    row = (tl.load(table + tl.program_id(0)) + skew).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0) * 16 + i, tl.load(row + i))


def test_a_pointer_from_a_table_may_reach_any_tensor_but_must_be_aligned():
    rows, out = [torch.randn(32), torch.randn(32)], torch.empty(2, 16)
    table = torch.tensor([row.data_ptr() for row in rows])
    through_table[(2,)](table, out, 4)
    assert torch.equal(out, torch.stack(rows)[:, 1:17])
    assert mentions(report(through_table[(2,)], table, out, 2), "misaligned", "program (0, 0, 0)")
    assert mentions(report(through_table[(2,)], table * 0, out, 4), "outside every tensor", "index [0]")


@tw.jit
def as_words(data, out, skip):
    tl.store(out, tl.load((data + skip).to(tl.pointer_type(tl.int32))))


def test_a_misaligned_access_names_its_argument():
    data, out = torch.ones(16, dtype=torch.uint8), torch.empty(1, dtype=torch.int32)
    assert mentions(report(as_words[(1,)], data, out, 3), "misaligned", "element 3 of `data`", "multiple of 4")
    as_words[(1,)](data, out, 12)
    assert out == 0x01010101


@tw.jit(do_not_specialize=["start", "step", "group", "sign"])
def hinted(x, out, start, step, group, sign):
    i = tl.arange(0, 32)
    tl.assume(sign >= 0)
    offsets = tl.max_contiguous(tl.multiple_of(start + i, 8) + i * step, 32)
    tl.store(out + i, tl.load(x + offsets) + tl.max_constancy(i // group, 4) + sign)


@pytest.mark.parametrize(
    "numbers, parts",
    [
        ((3, 0, 4, 0), ("tl.multiple_of promises a multiple of 8", "index [0]", "is 3", "`start`")),
        ((8, 1, 4, 0), ("tl.max_contiguous promises", "index [1]", "`step`")),
        ((8, 0, 6, 0), ("tl.max_constancy promises", "index [6]", "`group`")),
        ((8, 0, 4, -2), ("tl.assume promises", "is -2", "`sign`")),
    ],
)
def test_a_false_hint(numbers, parts):
    x, out = torch.arange(128.0), torch.empty(32)
    assert mentions(report(hinted[(1,)], x, out, *numbers), "false hint in program (0, 0, 0)", *parts)
    hinted[(1,)](x, out, 24, 0, 8, 0)
    assert torch.equal(out, x[24:56] + torch.arange(32) // 8)


@tw.jit
def promised_starts(starts, x, out):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + tl.multiple_of(tl.load(starts + i), 8)))


def test_a_loaded_tile_has_no_runs_unless_they_are_promised():
    x, out = torch.arange(32.0), torch.empty(4)
    assert mentions(report(promised_starts[(1,)], 8 + torch.arange(4), x, out), "multiple of 8", "index [1]", "is 9")
    promised_starts[(1,)](8 * torch.arange(4), x, out)
    assert torch.equal(out, x[::8])


@tw.jit
def strided_rows(x, out, stride, rows):
    offset = 0
    for _ in range(4):
        offset += tl.program_id(0) * stride
    i = tl.arange(0, 4)
    scattered = (i + stride) * 1103515245 * 1103515245 & 3
    cancelled = (i + stride) * 8 - stride * 8
    row = tl.load(x + offset.to(tl.int64) + i, mask=tl.program_id(0) < rows)
    tl.store(out + i, row + tl.load(x + scattered) + tl.load(x + cancelled), mask=tl.program_id(0) == 0)


def test_an_offset_that_wraps_back_into_the_tensor_but_not_a_hash_or_a_masked_lane():
    x, out = torch.ones(32), torch.empty(4)
    text = report(strided_rows[(2,)], x, out, 2**30, 2)
    assert mentions(text, "overflow", "program (1, 0, 0)", f"not element {2**32} of `x`", "row = tl.load", "tl.int64")
    strided_rows[(2,)](x, out, 2**30, 1)
    assert out.tolist() == [3] * 4


@tw.jit
def add_under_lock(locks, total, spins, UNLOCK: tl.constexpr, LOCK: tl.constexpr = True):
    count = 0
    if LOCK:
        while tl.atomic_cas(locks + 2, 0, 1) == 1:
            count += 1
    tl.store(total, tl.load(total) + 1)
    tl.store(spins + tl.program_id(0), count)
    if UNLOCK:
        tl.debug_barrier()
        tl.atomic_xchg(locks + 2, 0)


def counters():
    return [torch.zeros(4, dtype=torch.int32) for _ in range(3)]


def test_a_lock_that_is_never_released_is_a_deadlock():
    text = report(add_under_lock[(2,)], *counters(), UNLOCK=False)
    assert mentions(text, "deadlock", "program (1, 0, 0) spins on element 2 of `locks`", "while tl.atomic_cas")


def test_races_are_found_on_request_and_a_lock_prevents_them(monkeypatch):
    add_under_lock[(3,)](*counters(), UNLOCK=False, LOCK=False)
    with tw.checking(races=True):
        add_under_lock[(3,)](*(tensors := counters()), UNLOCK=True)
        assert tensors[1][0] == 3
        x = torch.arange(48.0)
        copy[(2,)](x, torch.empty(32), 0, 0)
        assert mentions(report(copy[(2,)], x, x, 16, 1), "race in program (1, 0, 0)", "16 of `out`", "'s load")
    monkeypatch.setenv("TILEWRIGHT_CHECK", "races")
    text = report(add_under_lock[(3,)], *counters(), UNLOCK=False, LOCK=False)
    assert mentions(text, "race in program (1, 0, 0)", "element 0 of `total`", "program (0, 0, 0)'s store")
    monkeypatch.setenv("TILEWRIGHT_CHECK", "race")
    with pytest.raises(ValueError, match="TILEWRIGHT_CHECK has 'race'"):
        copy[(1,)](x, x, 0, 1)


@tw.jit
def scatter(places, values, out):
    i = tl.arange(0, 2)[:, None] * 3 + tl.arange(0, 3)
    place = tl.load(places + i)
    tl.store(out + place, tl.load(values + i), mask=place >= 0)


def test_two_elements_of_a_store_may_share_an_address_only_with_one_value():
    places, out, nan = torch.tensor([4, -1, 1, -1, 0, 1]), torch.zeros(5, dtype=torch.bfloat16), float("nan")
    for first, second in (7, 7), (0.0, -0.0), (nan, -nan):
        scatter[(1,)](places, torch.tensor([1, 2, first, 3, 4, second], dtype=out.dtype), out)
    for first, second in (nan, 7.0), (2.5, 7.0):
        text = report(scatter[(1,)], places, values := torch.tensor([1, 2, first, 3, 4, second], dtype=out.dtype), out)
        assert mentions(text, "colliding store", "[0, 2] and [1, 2]", f"{first} and 7.0", "element 1 of `out`")
    assert "tl.store(out + place" in text and out[1].isnan()
    with tw.checking(collisions=False):
        scatter[(1,)](places, values, out)
    assert out[1] in (2.5, 7)


@tw.jit
def count_and_say(total):
    tl.device_print("before", tl.atomic_add(total, 1))


def test_checking_leaves_no_trace(capsys):
    count_and_say[(3,)](total := torch.zeros(1, dtype=torch.int32))
    assert total == 3 and capsys.readouterr().out.count("before") == 3
