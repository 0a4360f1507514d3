"""What kernels compile to on each AMD target, and that the result is right."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends import registry
from tilewright.backends.amd import artifact
from tilewright.backends.amd.matrix.atoms import matrix_atoms
from tilewright.backends.amd.targets import TARGET_NAMES, by_name
from tilewright.compiler.evaluate.banks import counting_bank_conflicts

every_target = pytest.mark.parametrize("tw_target", TARGET_NAMES, indirect=True)
TORCH = {
    **{tl.float16: torch.float16, tl.bfloat16: torch.bfloat16, tl.float32: torch.float32, tl.float64: torch.float64},
    **{tl.int8: torch.int8, tl.uint8: torch.uint8, tl.int32: torch.int32},
    **{tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2},
    **{tl.float8e4b8: torch.float8_e4m3fnuz, tl.float8e5b16: torch.float8_e5m2fnuz},
}


def instructions(compiled):
    return set(re.findall(r"^\t([a-z]\w+?)(?:_e32|_e64)?\b", compiled.asm["amdgcn"], re.MULTILINE))


@pytest.mark.parametrize(
    ("name", "resolved", "size", "capability"),
    [
        ("gfx942:sramecc+:xnack-", "gfx942", 64, "mfma"),
        ("gfx90a:wave64", "gfx90a", 64, "mfma"),
        ("gfx1101", "gfx1101", 32, "wmma"),
        ("gfx1151:wave64", "gfx1151:wave64", 64, "wmma"),
        ("gfx1200:wave32", "gfx1200", 32, "fp8"),
    ],
)
def test_relatives_and_suffixes_resolve(name, resolved, size, capability):
    target = registry.by_name(name)[1]
    assert (target.name, target.subgroup_size, target.vendor) == (resolved, size, "amd")
    assert capability in target.capabilities
    assert (
        f"amdhsa--{name.partition(':')[0]}" in copy.compile(torch.float32, torch.float32, 8, target=name).asm["amdgcn"]
    )


@pytest.mark.parametrize("name", ["gfx942:wave32", "gfx1100:wave32:wave64", "gfx942:fast", "gfx803"])
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match="unknown target"):
        registry.by_name(name)


@tw.jit
def one_product(a, b, c, M: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    m, k = tl.arange(0, M), tl.arange(0, K)
    x, y = tl.load(a + m[:, None] * K + k), tl.load(b + k[:, None] * M + m)
    tl.store(c + m[:, None] * M + m, tl.dot(x, y, input_precision=PRECISION))


@every_target
def test_each_atom_is_chosen_emitted_and_exact(tw_target):
    torch.manual_seed(0)
    for atom in matrix_atoms(by_name(tw_target.name)):
        (size, _, depth), (b_type, a_type, c_type) = atom.shape, (TORCH[dtype] for dtype in atom.dtypes)
        a, b = (torch.randint(0 if a_type is torch.uint8 else -4, 5, shape) for shape in ((size, depth), (depth, size)))
        args = [x.to(tw_target.device) for x in (a.to(a_type), b.to(b_type), torch.empty(size, size, dtype=c_type))]
        precision = "tf32" if "xf32" in atom.name else "ieee"
        compiled = one_product[(1,)](*args, size, depth, precision, num_warps=1, matrix_instr_nonkdim=size)
        assert torch.equal(args[2].cpu().long(), a @ b), atom
        assert compiled.metadata.mma_atom == atom.name and atom.name in instructions(compiled)


@pytest.mark.parametrize("tw_target", ["gfx90a"], indirect=True)
@pytest.mark.parametrize("dtype, half", [(torch.float8_e5m2, "bf16_1k"), (torch.float8_e4m3fn, "f16")])
def test_no_fp8_value_becomes_a_subnormal_that_mfma_would_flush(tw_target, dtype, half):
    a = (torch.arange(256) % 8).to(torch.uint8).view(dtype).view(16, 16)  # the smallest codes
    b, c = torch.eye(16).to(dtype), torch.empty(16, 16, device=tw_target.device)
    compiled = one_product[(1,)](a.to(c.device), b.to(c.device), c, 16, 16, "ieee", num_warps=1)
    assert torch.equal(c.cpu(), a.float())
    assert f"v_mfma_f32_16x16x16{half}" in instructions(compiled)
    assert re.findall(r"amdhsa_float_denorm_mode_\w+ (\d)", compiled.asm["amdgcn"]) == ["3", "3"]  # all else keeps them


@tw.jit
def matmul(a, b, c, M, N, K, a_m, a_k, b_k, b_n, first, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BK)
    n = (tl.program_id(1) - first) * BN + tl.arange(0, BN)
    a += m[:, None] * a_m + k[None, :] * a_k
    b += first * 16 + k[:, None] * b_k + (n % N)[None, :] * b_n
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        x = tl.load(a, mask=(m[:, None] < M) & (k[None, :] < K - start), other=0.0)
        acc = tl.dot(x, tl.load(b, mask=k[:, None] < K - start, other=0.0), acc)
        a += BK * a_k
        b += BK * b_k
    column = tl.program_id(1) * BN + tl.arange(0, BN)
    tl.store(c + m[:, None] * N + column, acc, mask=(m[:, None] < M) & (column < N))


@every_target
@pytest.mark.parametrize(
    ("order", "tile", "size"),
    [("nn", (128, 128, 32), 16), ("tt", (64, 64, 64), 32)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in (("nt", (128, 64, 64), 16), ("tn", (64, 128, 32), 32))],
)
def test_a_matmul_is_wide_prefetched_and_free_of_bank_conflicts(tw_target, order, tile, size):
    torch.manual_seed(0)
    a, b = (torch.randint(-3, 4, shape, device=tw_target.device).half() for shape in ((112, 80), (80, 112)))
    a, b = (x.T.contiguous().T if letter == "t" else x for x, letter in zip((a, b), order))
    c, grid = a.new_empty(112, 112), (tw.cdiv(112, tile[0]), tw.cdiv(112, tile[1]))
    with counting_bank_conflicts() as conflicts:
        compiled = matmul[grid](a, b, c, 112, 112, 80, *a.stride(), *b.stride(), 0, *tile, matrix_instr_nonkdim=size)
    assert torch.equal(c.cpu().float(), a.cpu().float() @ b.cpu().float())
    assert conflicts.total() == 0 and bool(conflicts) == tw_target.simulated
    assert {"buffer_load_dwordx4", "buffer_load_b128"} & instructions(compiled)
    assert not any("saveexec" in name for name in instructions(compiled))
    slots = 2 if "direct_to_lds" in tw_target.capabilities else 1
    assert compiled.metadata.shared == slots * 2 * tile[2] * (tile[0] + tile[1]) and compiled.n_spills == 0
    assert sum("pipelined through 2" in remark.text for remark in compiled.remarks) == 2


@pytest.mark.parametrize("tw_target", ["gfx942"], indirect=True)
def test_a_wrapped_index_may_be_negative(tw_target):
    torch.manual_seed(0)
    a, wide = (torch.randint(-3, 4, shape, device=tw_target.device).half() for shape in ((32, 64), (64, 64)))
    c = a.new_empty(32, 32)
    matmul[(1, 1)](a, wide, c, 32, 32, 64, 64, 1, 64, 1, 2, 32, 32, 32)
    columns = 32 + torch.fmod(torch.arange(-64, -32), 32)
    assert torch.equal(c.cpu().float(), a.cpu().float() @ wide.cpu().float()[:, columns])


@tw.jit
def column_reads(x, out):
    rows = tl.arange(0, 64)
    tile = tl.load(x + rows[:, None] * 32 + tl.arange(0, 32))
    tl.store(out + rows[:, None], tl.gather(tile, tl.zeros((64, 1), tl.int32), 1))


def test_the_counter_sees_lanes_that_read_one_bank():
    with tw.target("gfx942"), counting_bank_conflicts() as conflicts:
        column_reads[(1,)](torch.randn(64, 32), torch.empty(64), num_warps=1)
    assert {op.name: lost for op, lost in conflicts.items() if lost} == {"shared.load": 2 * 31}


@tw.jit
def chained(q, k, v, out):
    m, n = tl.arange(0, 128)[:, None], tl.arange(0, 32)
    square = n[:, None] * 32 + n
    scores = tl.dot(tl.load(q + m * 32 + n), tl.trans(tl.load(k + square)))
    scores -= tl.max(scores, 1)[:, None]
    tl.store(out + m * 32 + n, tl.dot(scores.to(tl.float16), tl.load(v + square)))


@every_target
def test_a_dot_feeds_a_dot_without_lds(tw_target):
    torch.manual_seed(0)
    q, k, v = (torch.randint(-2, 3, (rows, 32)).float() for rows in (128, 32, 32))
    scores, out = q @ k.T, torch.empty(128, 32, device=tw_target.device).half()
    compiled = chained[(1,)](*(x.half().to(tw_target.device) for x in (q, k, v)), out, matrix_instr_nonkdim=32)
    assert torch.equal(out.cpu(), ((scores - scores.amax(1, keepdim=True)) @ v).half())
    assert compiled.asm["lanes"].count("shared.store") == 3  # one for each input


@tw.jit
def across_lanes(x, out):
    i = tl.arange(0, 64)
    row = tl.load(x + i)
    tl.store(out + i, tl.cumsum(row, 0) + tl.sum(row) + 1000 * tl.argmax(row, 0))
    tl.store(out + 64 + i, tl.sort(row) + 100 * tl.flip(row, 0))
    tl.store(out + 128 + i, tl.reshape(tl.trans(tl.reshape(row, (8, 8))), (64,)) + row)


@every_target
def test_a_wave_reduces_scans_and_sorts_without_lds(tw_target):
    torch.manual_seed(0)
    x, out = torch.randperm(64).int(), torch.empty(3, 64, dtype=torch.int32, device=tw_target.device)
    compiled = across_lanes[(1,)](x.to(tw_target.device), out, num_warps=1)
    expected = [x.cumsum(0) + x.sum() + 1000 * x.argmax(), x.sort()[0] + 100 * x.flip(0), x.view(8, 8).T.flatten() + x]
    assert out.tolist() == [row.tolist() for row in expected]
    assert compiled.metadata.shared == 0 and any(name.endswith("_dpp") for name in instructions(compiled))


@tw.jit
def copy(x, out, n):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i, mask=i < n, other=7), mask=i < 2 * n)


@pytest.mark.parametrize("tw_target", ["gfx942", "gfx1201"], indirect=True)
def test_only_compact_tensors_go_through_buffers(tw_target):
    for size, kind in ((2048, "buffer_load"), (2**28, "global_load")):
        x, out = torch.empty(size, device=tw_target.device), torch.zeros(1024, device=tw_target.device)
        x[-1024:] = torch.arange(1024)
        compiled = copy[(1,)](x[-1024:], out, 496)
        assert out.tolist() == [*range(496), *[7] * 496, *[0] * 32]
        assert {name[:11] for name in instructions(compiled) if re.match("(buffer|global)_load", name)} == {kind}


def test_waves_per_eu_bounds_the_registers():
    args = (*[torch.float16] * 3, *[256] * 4, 1, 256, 1, 0, 128, 128, 32)
    free, bounded = (matmul.compile(*args, target="gfx942", waves_per_eu=waves) for waves in (0, 4))
    assert bounded.n_regs <= 512 // 4 < free.n_regs


@tw.jit
def store_then_reverse(x, out):
    i = tl.arange(0, 256)
    total = tl.sum(tl.load(x + i))
    tl.store(out + i, total + i)
    tl.store(x + i, tl.load(out + 255 - i))


def test_only_a_barrier_between_global_accesses_waits_for_them():
    llvm = store_then_reverse.compile(torch.int32, torch.int32, target="gfx1100").asm["llir"]
    assert "mmra" not in re.findall(r"fence .* release.*", llvm)[-1]
    llvm = chained.compile(*[torch.float16] * 3, torch.float32, target="gfx1100").asm["llir"]
    assert all("mmra" in fence for fence in re.findall("fence .*", llvm)) and "fence" in llvm


@tw.jit
def with_assembly(x):
    tl.store(x, tl.inline_asm_elementwise("v_mov_b32 $0, $1", "=v,v", [tl.load(x)], tl.int32, is_pure=True, pack=1))


def test_what_llvm_would_die_of_is_an_error():
    with pytest.raises(tw.CompilationError, match="assembly"):
        with_assembly.compile(torch.int32, target="gfx942")
    with pytest.raises(tw.OutOfResources, match="shared memory"):
        one_product.compile(*[torch.float32] * 3, 64, 1024, "ieee", target="gfx942")
    with pytest.raises(tw.OutOfResources, match="threads"):
        copy.compile(torch.float32, torch.float32, 8, target="gfx942", num_warps=32)


def test_a_float_atomic_on_pinned_memory_is_not_left_to_the_hardware(monkeypatch):
    """Pinned memory is fine-grained, and there gfx90a's float atomics do nothing."""

    @tw.jit
    def count(total):
        tl.atomic_add(total, 1.0)

    assert "global_atomic_add_f32" in count.compile(torch.zeros(1), target="gfx90a").asm["amdgcn"]
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: True)
    code = count.compile(torch.zeros(1), target="gfx90a").asm["amdgcn"]
    assert "global_atomic_add_f32" not in code and "global_atomic_cmpswap" in code


@tw.jit
def accumulate(x, total, old, n):
    i = tl.arange(0, 512)
    tl.store(old + i, tl.atomic_add(total + i, tl.load(x + i), mask=i < n))


@pytest.mark.parametrize(
    ("tw_target", "dtype", "n", "packed"),
    [
        ("gfx942", torch.bfloat16, 496, True),
        ("gfx942", torch.float16, 497, False),  # the mask may part a pair
        *(
            pytest.param(target, dtype, 496, packed, marks=pytest.mark.slow)
            for target, dtype, packed in (
                ("gfx90a", torch.float16, True),
                ("gfx90a", torch.bfloat16, False),
                ("gfx950", torch.float16, True),
                ("gfx1100", torch.float16, False),
                ("gfx1201", torch.bfloat16, True),
            )
        ),
    ],
    indirect=["tw_target"],
)
def test_pairs_of_halves_are_added_by_one_atomic(tw_target, dtype, n, packed):
    x, total = torch.randn(2, 512, device=tw_target.device).to(dtype)
    before, old, live = total.clone(), torch.empty_like(x), torch.arange(512, device=x.device) < n
    code = accumulate[(1,)](x, total, old, n, num_warps=2).asm["amdgcn"]
    assert torch.equal(total, torch.where(live, before + x, before)) and torch.equal(old[:n], before[:n])
    assert ("atomic_pk_add" in code, "atomic_cmpswap" in code) == (packed, not packed)
    assert dtype != torch.bfloat16 or packed == ("packed_atomics" in tw_target.capabilities)


@tw.jit
def row_extremes(x, highest, lowest):
    rows = tl.arange(0, 4)
    values = tl.load(x + rows[:, None] * 2048 + tl.arange(0, 2048))
    tl.store(highest + rows, tl.max(values, 1))
    tl.store(lowest + rows, tl.min(values, 1))


@pytest.mark.parametrize("tw_target", ["gfx1201"], indirect=True)
def test_a_thread_takes_the_extremes_of_its_registers_three_at_a_time(tw_target):
    x = torch.randn(4, 2048, generator=torch.Generator().manual_seed(0))
    x[1, ::3] = torch.nan
    assembly = row_extremes[(1,)](x, highest := torch.empty(4), lowest := torch.empty(4), num_warps=1).asm["amdgcn"]
    assert torch.equal(highest, x.nan_to_num(-9).amax(1)) and torch.equal(lowest, x.nan_to_num(9).amin(1))
    assert assembly.count("v_max3_num_f32") >= 4 * 30 and assembly.count("v_min3_num_f32") >= 4 * 30


def test_the_assembly_is_written_when_it_is_first_read_and_never_again(monkeypatch):
    @tw.jit
    def mark(x):
        tl.store(x, 1)

    written, assembly_of = [], artifact.assembly_of
    monkeypatch.setattr(artifact, "assembly_of", lambda *given: written.append(given) or assembly_of(*given))
    compiled = mark.compile(torch.int32, target="gfx942")
    assert compiled.binary and not written
    assert "s_endpgm" in compiled.asm["amdgcn"] and compiled.asm == mark.compile(torch.int32, target="gfx942").asm
    assert len(written) == 1
