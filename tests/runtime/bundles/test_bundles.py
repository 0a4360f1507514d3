"""A bundle serves what its script launched, and never anything else."""

import hashlib
import json
import random
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright.backends.cpu.host import this_processor
from tilewright.backends.cpu.portability import chosen_processor
from tilewright.ops import configurations
from tilewright.runtime.build import Build
from tilewright.runtime.bundles import file_format

KERNELS = """
import os
import torch
import tilewright as tw
import tilewright.language as tl

FACTOR = 2
settings = type(os)("settings")
settings.shift = 0

@tw.constexpr_function
def factor():
    return FACTOR

@tw.jit
def callee(x):
    return x * factor()

@tw.jit
def scale(x, y, n, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.device_assert(n != 48, "not 48")
    tl.store(y + i, callee(tl.load(x + i, i < n)), i < n)

def timer(call, quantiles):
    timed.append(call)
    return -len(timed)

timed, configs = [], [tw.Config({"BLOCK": 32}), tw.Config({"BLOCK": 128})]
tuned = tw.autotune(configs, key=["n"], do_bench=timer)(scale)
unwatched = tw.autotune(configs, key=["n"])(scale)

def run(kernel=scale, n=64, x=None, **options):
    x, y = torch.arange(n).float() if x is None else x, torch.zeros(n)
    kernel[lambda args: (tw.cdiv(n, args["BLOCK"]),)](x, y, n, **options)
    return x, y
"""


def with_main(*lines, source=KERNELS):
    return "\n    ".join([f"{source}\nif __name__ == '__main__':", *lines])


def doubles(x, y):
    return torch.equal(2 * x, y)


def rewritten(path, change):
    """As a later release, or a careless tool, might have written it: with a checksum that is right."""
    magic, _, index, data = path.read_bytes().split(b"\n", 3)
    change(index := json.loads(index))
    body = json.dumps(index).encode() + b"\n" + data
    path.write_bytes(b"\n".join([magic, hashlib.sha256(body).hexdigest().encode(), body]))


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.fixture
def plain(deployment, made):
    """With a bundle of one launch."""
    if not made:
        assert deployment.build(with_main("run()")) == 0
        made["bytes"] = deployment.file.read_bytes()
    deployment.file.write_bytes(made["bytes"])
    return deployment


def test_a_bundle_serves_another_folder_and_release_without_tracing(plain, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.caching.specialisation.OWN_CODE", "a later release")
    monkeypatch.setattr("tilewright.runtime.caching.specialisation.trace", None)
    assert doubles(*plain.serve(KERNELS)["run"](n=4096))
    assert (plain.bundle.release, plain.bundle.targets, plain.bundle.kernels) == (tw.__version__, ["cpu"], ["scale"])


@pytest.mark.parametrize(
    "launch, message",
    [
        ({"n": 65}, "argument `n` is int32, from 0 to 1073741823; it was built for int32, a multiple of 16"),
        ({"n": 1}, "argument `n` is int32, equal to 1"),
        ({"x": torch.ones(65)[1:]}, "argument `x` is a pointer to fp32, aligned to 4 bytes"),
        ({"x": torch.ones(64).half()}, "argument `x` is a pointer to fp16"),
        ({"BLOCK": 16}, "argument `BLOCK` is 16; it was built for 64"),
        ({"num_warps": 8}, "option `num_warps` is 8; it was built for the default"),
    ],
)
def test_a_miss_names_the_kernel_and_what_differs(plain, launch, message):
    with pytest.raises(tw.NotCompiled, match=f"(?s)^scale would have to be compiled.*{re.escape(message)}") as miss:
        plain.serve(KERNELS)["run"](**launch)
    assert str(miss.value).count("it was built for") == 1


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_overlaps_large_grids_and_other_targets_are_misses(plain):
    names, x = plain.serve(KERNELS), torch.ones(64)
    with pytest.raises(tw.NotCompiled, match="overlap are `x`, `y`; it was built for none"):
        names["scale"][(1,)](x, x, 64)
    with pytest.raises(tw.NotCompiled, match="`large_grid` is True"):
        names["scale"][(2**25,)](x, x.clone(), 64)
    with tw.target("gfx942"), pytest.raises(tw.NotCompiled, match="are cpu: build it with `--target gfx942`"):
        names["run"]()


@pytest.mark.parametrize(
    "old, new", [("FACTOR = 2", "FACTOR = 3"), ("return FACTOR", "return FACTOR + 1"), ("x * factor()", "x * 3")]
)
def test_an_edited_kernel_is_an_error_or_is_compiled(plain, monkeypatch, old, new):
    names = plain.serve(KERNELS.replace(old, new))
    with pytest.raises(tw.NotCompiled, match="has changed since"):
        names["run"]()
    monkeypatch.setenv("TILEWRIGHT_NO_COMPILE", "0")
    x, y = names["run"]()
    assert torch.equal(3 * x, y)


def test_a_builtin_that_has_since_been_hidden_is_an_edit(deployment):
    source = KERNELS.replace("x * factor()", "x * max(1, 2)")
    assert deployment.build(with_main("run()", source=source)) == 0
    with pytest.raises(tw.NotCompiled, match="has changed since"):
        deployment.serve(source + "max = min")["run"]()


def test_a_function_that_is_assigned_into_the_language_is_an_edit(deployment, monkeypatch):
    source = KERNELS.replace("x * factor()", "2 * tl.math.abs(x)") + "@tw.jit\ndef theirs(x): return 3 * x\n"
    assert deployment.build(with_main("run()", source=source)) == 0
    names = deployment.serve(source)
    monkeypatch.setattr("tilewright.language.math.abs", names["theirs"])
    with pytest.raises(tw.NotCompiled, match="has changed since"):
        names["run"]()


def test_a_global_that_is_rebound_between_loading_and_launching_is_noticed(plain):
    run = plain.serve(KERNELS)["run"]
    tw.load_bundle(plain.file)
    run.__globals__["FACTOR"] = 3
    with pytest.raises(tw.NotCompiled, match="has changed since"):
        run()


def test_the_fast_path_is_written_only_for_a_binary_that_is_launched_again(deployment):
    assert deployment.build(with_main("run()", "run(n=3)", "run(n=2)")) == 0
    names, counts = deployment.serve(KERNELS), []
    for n in 64, 3, 64, 64, 2, 2:
        assert doubles(*names["run"](n=n))
        counts.append(len(names["scale"]._launchers.by_key))
    assert counts == [0, 0, 0, 1, 1, 2]


def test_a_global_that_is_rebound_after_a_launch_is_noticed(plain):
    run = plain.serve(KERNELS)["run"]
    assert all(doubles(*run()) for _ in range(3))
    run.__globals__["FACTOR"] = 3
    with pytest.raises(tw.NotCompiled, match="has changed since"):
        run()


@pytest.mark.parametrize(
    "expression",
    [
        'int(os.environ["AMOUNT"])',
        'int(__import__("os").getenv("AMOUNT"))',
        "Box.amount",
        "read(settings)",
        "other.amount",
        'settings.__dict__["amount"]',
        'int("{0.amount}".format(settings))',
        "callee.amount",
    ],
)
def test_what_the_source_does_not_fix_is_checked_by_tracing(deployment, monkeypatch, capsys, expression):
    source = KERNELS.replace("return FACTOR", f"return {expression}") + (
        "class Box: pass\n"
        "def other(): pass\n"
        "def read(module): return module.amount\n"
        "Box.amount = callee.amount = other.amount = settings.amount = int(os.environ['AMOUNT'])\n"
    )
    monkeypatch.setenv("AMOUNT", "2")
    assert deployment.build(with_main("run()", source=source)) == 0 and "by tracing" in capsys.readouterr().out
    assert doubles(*deployment.serve(source)["run"]())
    monkeypatch.setenv("AMOUNT", "3")
    with pytest.raises(tw.NotCompiled, match="traces to other code"):
        deployment.serve(source)["run"]()


def test_a_kernel_that_is_checked_by_tracing_may_move_to_other_lines(deployment, capsys):
    source = KERNELS.replace("return FACTOR", "return Box.amount") + "class Box: amount = 2\n"
    assert deployment.build(with_main("run(debug=True)", source=source)) == 0
    assert "by tracing" in capsys.readouterr().out
    run = deployment.serve("\n" + source.replace("@tw.jit\ndef scale", "\n\n@tw.jit\ndef scale"))["run"]
    assert doubles(*run(debug=True))
    with pytest.raises(tw.ExecutionError, match=r'(?s)folder1.model.py", line 25.*tl.device_assert'):
        run(n=48, debug=True)


@pytest.mark.usefixtures("alias_groups_on_the_cpu")
def test_tuning_results_overlaps_and_assertions_are_served(deployment):
    in_place = "x = torch.ones(64); scale[(1,)](x, x, 64)"
    assert deployment.build(with_main("run(tuned)", "run(debug=True)", in_place)) == 0
    names, x = deployment.serve("\n\n\n" + KERNELS), torch.ones(64)
    assert doubles(*names["run"](names["tuned"])) and names["tuned"].best_config.kwargs == {"BLOCK": 128}
    assert names["timed"] == [] and len(deployment.bundle.binaries) == 4  # not the configuration that lost
    with pytest.raises(tw.NotCompiled, match="(?s)would have to be tuned.*`n` is 128; it was built for 64"):
        names["run"](names["tuned"], n=128)
    names["scale"][(1,)](x, x, 64)
    assert x.eq(2).all()
    with pytest.raises(tw.ExecutionError, match=r'(?s)folder1.model.py", line 25.*tl.device_assert'):
        names["run"](n=48, debug=True)


def test_further_sizes_need_no_launch(deployment):
    script = with_main(
        "tw.load_bundle('the one that is being made')",
        "scale.warmup(torch.float32, torch.float32, 7, grid=(1,))",
        "tuned.warmup(torch.float32, torch.float32, 8, grid=(1,))",
        "with tw.compile_only(): assert not run(tuned, n=2)[1].any() and not timed",
    )
    assert deployment.build(script) == 0
    names = deployment.serve(KERNELS)
    assert all(doubles(*names["run"](names[kernel], n)) for kernel, n in [("scale", 7), ("tuned", 8), ("tuned", 2)])


def test_a_launch_that_the_script_gives_up_on_is_left_out(deployment, monkeypatch):
    def compile_small(build, compile=Build.compile):
        if build.described["BLOCK"] == 128:
            raise tw.OutOfResources(2, 1, "shared memory")
        return compile(build)

    with monkeypatch.context() as patch:
        patch.setattr(Build, "compile", compile_small)
        assert (
            deployment.build(with_main("try: run(BLOCK=128)", "except tw.OutOfResources: run(BLOCK=32, num_stages=3)"))
            == 0
        )
    assert len(deployment.serve(KERNELS)["tuned"].warmup(torch.float32, torch.float32, 64, grid=(1,))) == 1


def test_explain_takes_a_kernel_from_a_bundle(plain):
    assert "callee(tl.load" in tw.explain(plain.serve(KERNELS)["run"]).text(decisions=True)


def test_compile_only_fills_the_cache(plain, monkeypatch):
    names = plain.serve(KERNELS)
    monkeypatch.setenv("TILEWRIGHT_NO_COMPILE", "")
    with tw.compile_only():
        assert not names["run"](n=3)[1].any()
        assert not names["scale"].warmup(torch.float32, torch.float32, 2, grid=(1,)).build.is_in_memory
    monkeypatch.setenv("TILEWRIGHT_NO_COMPILE", "1")
    assert doubles(*names["run"](n=3)) and doubles(*names["run"](n=2))


def test_a_bundle_that_is_loaded_after_a_miss_serves(plain):
    names = plain.serve(KERNELS)
    tw.runtime.bundles.loaded.clear()
    with pytest.raises(tw.NotCompiled, match="(?s)No bundle is loaded.*`BLOCK` is 64"):
        names["run"]()
    tw.load_bundle(plain.file)
    assert doubles(*names["run"]())


def test_targets_with_no_card_are_built_in_parallel_while_the_cpu_runs_the_script(deployment, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "2")
    script = with_main("for kernel, n in (scale, 64), (scale, 3), (unwatched, 64): assert run(kernel, n)[1][1] == 2")
    assert deployment.build(script, "--target", "sm_90") == 0
    printed = capsys.readouterr()
    assert "1 not timed" in printed.out
    assert "compiled 2/2" in printed.err or sys.platform == "win32"  # which cannot fork
    names = deployment.serve(KERNELS)
    with tw.target("sm_90a"):
        assert deployment.bundle.targets == ["sm_90a"] and doubles(*names["run"](names["unwatched"]))
        assert "folder1" in names["scale"].compile(torch.float32, torch.float32, 3).asm["ptx"]


def test_code_that_asks_for_the_size_of_a_card_that_is_not_there(deployment, monkeypatch, recwarn, capfd):
    count = "tw.runtime.driver.active.utils.get_device_properties(0)['multiprocessor_count']"
    script = with_main(f"run(BLOCK=64 if {count} == 132 else 32)")
    assert deployment.build(script, "--target", "sm_100") == 0
    # Beside a card, the script runs in a child process, whose warnings are printed.
    assert "set TILEWRIGHT_MULTIPROCESSORS" in capfd.readouterr().err + "".join(str(each.message) for each in recwarn)
    monkeypatch.setenv("TILEWRIGHT_MULTIPROCESSORS", "132")
    assert deployment.build(script, "--target", "sm_100") == 0
    names = deployment.serve(KERNELS)
    with tw.target("sm_100"):
        assert doubles(*names["run"](BLOCK=64))
        assert configurations._machine.__wrapped__(torch.device("cpu"), "sm_100").processors == 132
        monkeypatch.setenv("TILEWRIGHT_MULTIPROCESSORS", "-1")
        with pytest.raises(ValueError, match="TILEWRIGHT_MULTIPROCESSORS must be a positive"):
            eval(count)


@pytest.mark.slow
def test_several_targets_make_one_file(deployment, python):
    python("-m", "tilewright", "bundle", deployment.script(with_main("run()")), "-o", "model.bundle", "--no-launch",
           "--target", "gfx942", "bmg", "--target", "cpu", TILEWRIGHT_NO_COMPILE="1")  # fmt: skip
    names = deployment.serve(KERNELS)
    for target in "gfx942", "bmg", "cpu":
        with tw.target(target):
            assert doubles(*names["run"]())


@pytest.mark.slow
def test_the_kernels_of_torch_compile_are_bundled(deployment, python, tmp_path):
    script = deployment.script(
        "import torch, tilewright as tw, tilewright.inductor\n"
        "tw.load_bundle('model.bundle')\n"
        "x, f = torch.randn(8, 64), lambda x: x.sin().softmax(-1)\n"
        "torch.testing.assert_close(torch.compile(f, backend='tilewright')(x), f(x))\n"
    )
    python("-m", "tilewright", "bundle", script, "-o", "model.bundle", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "first"))
    shutil.rmtree(deployment.cache_dir)
    python(script, TILEWRIGHT_NO_COMPILE="1", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "second"))


def test_any_truncation_or_edit_is_refused(plain):
    sound, chosen = plain.file.read_bytes(), random.Random(0)
    places = [*range(90), len(sound) - 1, *chosen.sample(range(len(sound)), 50)]
    damaged = [sound[:at] for at in places] + [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in places]
    for content in [*damaged, sound + b"\0", sound.replace(b"\n", b"\r\n")]:
        plain.file.write_bytes(content)
        with pytest.raises(tw.BundleError, match="model.bundle"):
            tw.load_bundle(plain.file)
    plain.file.write_bytes(sound.replace(b"bundle 1", b"bundle 2", 1))
    with pytest.raises(tw.BundleError, match="version 2 of the format"):
        tw.load_bundle(plain.file)


@pytest.mark.parametrize("field", ["most_programs", "written", "arguments", "binary", "places", "requires"])
def test_a_field_of_the_wrong_type_is_refused(plain, field):
    rewritten(plain.file, lambda index: index["binaries"][0].update({field: "1 or exit()"}))
    with pytest.raises(tw.BundleError, match="malformed"):
        tw.load_bundle(plain.file)


def test_no_metadata_reaches_the_source_of_nvidias_launcher(monkeypatch):
    from tilewright.backends.nvidia import driver

    monkeypatch.setattr(driver, "_launch_kernel", SimpleNamespace)
    metadata = {"parameters": [], "persistent": True, "threads": 128, "shared": 0, "cluster": 1}
    for name in "threads", "shared", "cluster":
        with pytest.raises(ValueError, match="invalid literal"):
            driver._launcher(metadata | {name: "exit()"}, [], 0, 0, {})


def test_unknown_keys_are_passed_over_but_unknown_requirements_are_not(plain):
    def add_keys(index):
        index["later"] = index["binaries"][0]["later"] = index["binaries"][0]["metadata"]["later"] = True

    rewritten(plain.file, add_keys)
    assert doubles(*plain.serve(KERNELS)["run"]())
    rewritten(plain.file, lambda index: index["binaries"][0]["requires"].append("avx1024"))
    with pytest.raises(tw.NotCompiled, match="lacks: avx1024"):
        plain.serve(KERNELS)["run"]()


@pytest.mark.skipif(not this_processor().has("avx2"), reason="needs an x86-64 processor with AVX2")
def test_a_cpu_binary_is_served_only_where_its_instructions_are(deployment, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TILEWRIGHT_CPU", "x86-64-v2")
        older = chosen_processor(this_processor())
        assert deployment.build(with_main("run()")) == 0
    portable = deployment.file.rename(deployment.folder / "portable.bundle")
    assert "ymm" not in file_format.read(portable).binaries[0].artifact.asm["assembly"]
    assert deployment.build(with_main("run()")) == 0
    monkeypatch.setattr("tilewright.backends.cpu.this_processor", lambda: older)
    assert doubles(*deployment.serve(KERNELS, portable)["run"]())
    with pytest.raises(tw.NotCompiled, match="lacks: .*avx, avx2"):
        deployment.serve(KERNELS)["run"]()


@pytest.mark.parametrize(
    "source, flags, status, message",
    [
        ("1 / 0", [], 1, "ZeroDivisionError"),
        ("pass", [], 1, "launched and compiled no kernel"),
        ("pass", ["--target", "sm90a"], 2, "did you mean 'sm_90a'"),
        ("pass", ["--target", "h100"], 2, "unknown target 'h100'; the targets are"),
        ("pass", ["-o", "no/such/folder"], 2, "a folder that exists"),
        ("pass", ["-o", "model.py"], 2, "would overwrite"),
    ],
)
def test_a_failure_leaves_the_old_file(deployment, capsys, source, flags, status, message):
    deployment.file.write_text("old")
    assert deployment.build(source, *flags) == status
    assert message in capsys.readouterr().err and deployment.file.read_text() == "old"
