"""`explain`'s verdicts and findings: each fault is named on its line, and a kernel without one hears nothing."""

import re
from pathlib import Path

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from benchmarks.advice import kernels
from benchmarks.advice.cases import FAULTS, Launch, Tensors
from tilewright.backends.nvidia.ptxas import assembler
from tilewright.explanation import machine_code, report
from tilewright.runtime.launch.prediction import predict

pytest.importorskip("cuda.bindings", reason="times and spills need ptxas")
needs_nvdisasm = pytest.mark.skipif(not machine_code.find_nvdisasm(), reason="nvdisasm is not installed")
PROMISES = re.compile(r"multiple_of|max_contiguous|max_constancy|assume\(|fast_math")
SLOW_TO_COMPILE = ("spill", "dot on FMA", "small dot", "masked tile", "load not pipelined")
# Part of the line that each fault is blamed on, and the user's words that its finding must have.
EXPECTED = {
    "strided access": ("values = tl.load(", "4,096 apart, because of `width`"),
    "spill": ("row = tl.load(", "`num_warps=8`"),
    "few programs": ("tl.program_id(0)", "only 8 programs"),
    "dependent load": ("node = tl.load(", "`parents + node`"),
    "dot on FMA": ("tl.dot(", "`left` and `right`"),
    "unaligned rows": ("left = tl.load(", "`a_row` (2049) is not a multiple of 8"),
    "load not pipelined": ("left = tl.load(", "`num_stages` is 1"),
    "integer division": ("number % base", "Annotate `base`"),
    "fp64 arithmetic": ("wide = ", "`tl.load(x + i).to(DTYPE)`"),
    "contended atomic": ("tl.atomic_add(", "About 1,000,000 updates go to one element of `total`"),
    "small dot": ("tl.dot(", "`a` about 64 times"),
    "masked tile": ("row = tl.load(", "`columns < width` lets only 1.6% through"),
}


def explained(launch, target="sm_90a"):
    explanation = tw.explain(launch.kernel, *launch.args, grid=launch.grid, target=target, **launch.settings)
    assert "cost model failed" not in str(explanation) and not PROMISES.search(explanation.text(decisions=True))
    return explanation


def kinds(launch, target="sm_90a"):
    return [finding.kind for finding in explained(launch, target).kernels[0].findings]


def pair(fault):
    return FAULTS[fault](Tensors(blank=True))


@pytest.mark.parametrize(
    "fault", [pytest.param(fault, marks=[pytest.mark.slow] * (fault in SLOW_TO_COMPILE)) for fault in FAULTS]
)
def test_the_first_finding_names_the_fault_on_its_line_in_the_users_words(fault):
    (kernel,), (source, words) = explained(pair(fault).slow).kernels, EXPECTED[fault]
    first = kernel.findings[0]
    assert first.kind == fault and words in f"{first.problem} {first.advice}"
    assert source in Path(first.line.file).read_text("utf-8").splitlines()[first.line.number - 1]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_mended_kernel_computes_the_same_and_has_no_findings(fault):
    small, real = FAULTS[fault](Tensors(small=True)), pair(fault)
    small.check(small.slow)
    small.check(small.mended)
    slow, mended = (explained(launch).kernels[0] for launch in (real.slow, real.mended))
    assert mended.findings == [] and mended.verdict.microseconds < 0.85 * slow.verdict.microseconds


@tw.jit
def gather(x, indices, out):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + tl.load(indices + i)))


@tw.jit
def copy_rows(x, out, width, pitch):
    rows, columns = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 128)[None, :]
    tile = tl.load(x + rows * pitch + columns, mask=columns < width)
    tl.store(out + rows * pitch + columns, tile, mask=columns < width)


@tw.jit
def copy_flat(x, out, width: tl.constexpr, pitch):
    i = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(out + i, tl.load(x + i // width * pitch + i % width))


@tw.jit
def running_sums(x, out, steps):
    i, total = tl.program_id(0) * 512 + tl.arange(0, 512), tl.zeros((512,), tl.float32)
    for step in range(steps):
        total += tl.load(x + step * tl.num_programs(0) * 512 + i)
        tl.store(out + step * tl.num_programs(0) * 512 + i, total)


@tw.jit
def one_at_a_time(x, out, width):
    total = 0.0
    for column in range(width):
        total += tl.load(x + tl.program_id(0) * width + column)
    tl.store(out + tl.program_id(0), total)


def _bytes():
    return torch.empty(1 << 26, dtype=torch.float8_e5m2)


def _gather(indices):
    return Launch(gather, (len(indices) // 1024,), torch.empty(1 << 26), indices.int(), torch.empty(len(indices)))


def _rows(width, pitch, kernel=copy_rows, start=0):
    return Launch(kernel, (8192,), _bytes()[start:], _bytes(), width, pitch)


OTHERS = {
    "gather": (lambda: _gather(torch.randint(1 << 26, (1 << 21,))), "scattered access", "`x + tl.load(indices + i)`"),
    "pitch": (lambda: _rows(128, 129), "unaligned rows", "`pitch` (129) is not a multiple of 16"),
    "slice": (lambda: _rows(128, 128, start=1), "unaligned rows", "`x` does not start at a multiple of 16 bytes"),
    "exempt": (
        lambda: _rows(128, 128, tw.jit(copy_rows.fn, do_not_specialize=["pitch"])),
        "unaligned rows",
        "Take `pitch` out of `do_not_specialize`",
    ),
    "mask": (lambda: _rows(127, 128), "ragged mask", "`columns < width`"),
    "flat": (lambda: Launch(copy_flat, (8192,), _bytes(), _bytes(), 1001, 1001), "hidden contiguity", "`x`"),
    "scalars": (
        lambda: Launch(one_at_a_time, (4096,), torch.empty(4096, 4096), torch.empty(4096), 4096),
        "small tile",
        "only 1 element of `x`",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_faults(name):
    make, kind, words = OTHERS[name]
    first = explained(make()).kernels[0].findings[0]
    assert first.kind == kind and words in f"{first.problem} {first.advice}"


def test_the_data_decides_whether_a_gather_is_a_fault():
    assert kinds(_gather(torch.arange(1 << 21))) == [] and kinds(OTHERS["gather"][0]()) == ["scattered access"]


@pytest.mark.slow
def test_a_store_in_the_loop_is_blamed_only_where_the_tensors_overlap():
    x, out = torch.zeros(64, 132 * 512), torch.empty(64, 132 * 512)
    in_place, apart = (tw.explain(running_sums[(132,)], x, each, 64, target="sm_90a").kernels[0] for each in (x, out))
    assert any("a store in the loop may change `x`" in finding.problem for finding in in_place.findings)
    assert "load not pipelined" not in [finding.kind for finding in apart.findings]


@pytest.mark.parametrize("target", ["gfx942", "bmg", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_an_unmeasured_target_gets_findings_and_no_times(target):
    case = pair("strided access")
    explanation = explained(case.slow, target)
    verdict, text = explanation.kernels[0].verdict, str(explanation)
    assert verdict.microseconds is None and verdict.bound is None and verdict.instructions["global memory"]
    assert f"no speed has been measured on {target}" in text and not re.search(r"\d us|% of the time", text)
    assert kinds(case.slow, target) == ["strided access"] and kinds(case.mended, target) == []


@pytest.mark.slow
def test_every_gpu_finds_the_matrix_instructions(tw_target):
    if tw_target.subgroup_size == 1:
        pytest.skip("it has no cost model")
    case = pair("load not pipelined")
    slow, mended = (explained(launch, tw_target.name).kernels[0] for launch in (case.slow, case.mended))
    assert slow.verdict.instructions["matrix"] and mended.verdict.instructions["matrix"]
    assert "load not pipelined" not in [finding.kind for finding in mended.findings]


def test_the_cpu_gets_no_verdict_and_says_so():
    explanation = explained(pair("strided access").slow, "cpu")
    assert "there is no cost model for cpu" in str(explanation) and "No findings" not in str(explanation)


def test_an_empty_grid_is_not_called_an_unknown_one():
    slow = pair("strided access").slow
    explanation = tw.explain(slow.kernel, *slow.args, grid=(0,), target="sm_90a", **slow.settings)
    assert explanation.kernels[0].verdict.microseconds is None
    assert "the grid is empty" in str(explanation) and "no grid is known" not in str(explanation)
    assert "no grid is known" in str(tw.explain(explanation.kernels[0].compiled))


def test_without_a_grid_there_are_findings_and_no_time():
    slow = pair("strided access").slow
    types = [torch.float32] * 3
    from_types = tw.explain(slow.kernel, *types, 4096, ROWS=1024, target="sm_90a").kernels[0]
    from_binary = tw.explain(from_types.compiled).kernels[0]
    assert from_types.verdict.microseconds is None and "4,096 apart" in from_types.findings[0].problem
    assert "not adjacent" in from_binary.findings[0].problem
    assert not tw.explain(kernels.add_their_sum, *types[:2], 1024, target="sm_90a").kernels[0].findings
    with pytest.raises(TypeError, match="`x` must be a tensor"):
        tw.explain(slow.kernel, *types, 4096, ROWS=1024, target="sm_90a", grid=(1,))


def test_a_grid_function_sees_what_the_autotuner_and_the_heuristics_chose():
    stepped = tw.heuristics({"n": lambda arguments: len(arguments["x"])})(kernels.double)
    tuned = tw.autotune([tw.Config({"BLOCK": 1024}), tw.Config({"BLOCK": 512})], key=[])(stepped)
    x = torch.empty(1 << 23)
    (kernel,) = tw.explain(
        tuned, x, x.clone(), grid=lambda given: (given["n"] // given["BLOCK"],), target="sm_90a"
    ).kernels
    assert kernel.grids == [(8192, 1, 1)] and kernel.verdict.bound == "memory"


def test_the_verdict_is_the_cost_models_and_is_on_the_slowest_launch():
    x, out = torch.ones(1 << 20), torch.empty(1 << 20)
    with tw.explain(target="sm_90a") as explanation:
        for programs in (1024, 2, 512):
            kernels.double[(programs,)](x, out, len(x), BLOCK=1024)
    verdict = explanation.kernels[0].verdict
    prediction = predict(kernels.double, (2,), (x, out, len(x)), {"BLOCK": 1024}, "sm_90a")
    assert verdict.microseconds == pytest.approx(prediction.microseconds) and verdict.bound == "waiting"
    assert (verdict.programs, verdict.limit) == (2048 // 128, "threads") and "slowest, (2, 1, 1)" in str(explanation)


@pytest.mark.parametrize("source", [pytest.param("SASS", marks=needs_nvdisasm), "estimates", "AMD's assembly"])
def test_the_hot_loop_is_the_one_that_multiplies(source, monkeypatch):
    """A tile of 128 x 128 x 64 is four wgmma of 64 x 128 x 16 for each of two warpgroups, or 32 MFMA of 16 x 16 x 16
    for each of eight waves."""
    if source == "estimates":
        monkeypatch.setattr(machine_code, "find_nvdisasm", lambda: None)
    target, count = ("gfx942", 32) if "AMD" in source else ("sm_90a", 4)
    explanation = explained(pair("unaligned rows").mended, target)
    (kernel,) = explanation.kernels
    assert kernel.verdict.instructions["matrix"] == count and source in dict(kernel.verdict.figures)["hot loop"]
    assert not kernel.hot_loop.is_whole_kernel and ("HGMMA" in explanation.html()) == (source == "SASS")
    assert "conversion" not in str(explanation) and "tl.store" not in str(explanation)
    assert "tl.store" in explanation.text(decisions=True)


def test_a_remark_quotes_the_source_and_no_name_from_the_ir():
    @tw.jit
    def product(a, b, c, K):
        i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for k in range(0, K, 64):
            x = tl.load(a + (i // 3)[:, None] * K + k + i[None, :])
            total = tl.dot(x, tl.load(b + (k + i[:, None]) * 64 + i[None, :]), total)
        tl.store(c + i[:, None] * 64 + i[None, :], total)

    compiled = product.compile(torch.half, torch.half, torch.float, 256, target="sm_90a")
    assert any(remark.text.endswith("because of `i // 3`") for remark in compiled.remarks)


@pytest.mark.parametrize("fault", ["few programs", pytest.param("spill", marks=pytest.mark.slow)])
def test_without_ptxas_the_registers_are_estimated_and_the_findings_stay(fault, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(assembler, "_nvrtc", lambda: None)
    slow = pair(fault).slow
    explanation = explained(Launch(tw.jit(slow.kernel.fn), slow.grid, *slow.args, **slow.settings))
    (kernel,) = explanation.kernels
    assert not hasattr(kernel.compiled.metadata, "n_regs") and "an estimate of" in " ".join(str(explanation).split())
    assert kernel.findings[0].kind == fault and kernel.verdict.microseconds


def test_a_failure_of_the_model_is_named_and_stops_nothing(monkeypatch):
    monkeypatch.setattr(report, "seen", lambda *_: 1 / 0)
    x, out = torch.ones(1024), torch.empty(1024)
    text = str(tw.explain(kernels.double[(1,)], x, out, 1024, BLOCK=1024, target="sm_90a"))
    assert "the cost model failed on this kernel (ZeroDivisionError" in text and out.unique().tolist() == [2]
