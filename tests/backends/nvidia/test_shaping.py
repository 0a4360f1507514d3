"""What the driver is asked to launch, and that `explain` and the cost model see the code that was really built."""

import struct

import pytest
import torch

from tests.corpus.cases import Tensors, all_cases
from tilewright.backends.nvidia import BACKEND, driver, variants
from tilewright.backends.nvidia.ptxas import assembler
from tilewright.compiler.ir import to_text

PLAIN = {"parameters": ["int32"], "persistent": False, "threads": 256, "shared": 800, "cluster": 1, "symbol": "k"}


@pytest.fixture
def launched(monkeypatch):
    """From metadata and a grid: the blocks, their threads, their shared memory, and the arguments."""
    seen = []
    monkeypatch.setattr(driver, "_launch_kernel", lambda: lambda buffer, *_: seen.append(bytes(buffer)))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)

    def launch(metadata, grid, count):
        names = {"resident": 132, "shares_for": lambda programs, loaded: loaded // programs}
        driver._launcher(PLAIN | metadata, [], 0, 0, names)(*grid, 7)
        x, y, z, threads, _, _, shared, _, _, _, *arguments = struct.unpack_from(f"7I4xQQI4x{count}i", seen[-1])
        return (x, y, z), threads, shared, arguments

    return launch


@pytest.mark.parametrize(
    ("metadata", "grid", "expected"),
    [
        ({}, (5, 4, 3), ((5, 4, 3), 256, 800, [7])),
        ({"packed": 4}, (100, 1, 1), ((25, 1, 1), 32, 100, [7, 100, 4])),
        ({"packed": 4}, (100_001, 2, 1), ((3126, 2, 1), 256, 800, [7, 100_001, 32])),
        ({"persistent": True}, (50, 4, 1), ((132, 1, 1), 256, 800, [7, 50, 4, 1])),
        ({"persistent": True, "cluster": 2}, (5, 1, 1), ((6, 1, 1), 256, 800, [7, 5, 1, 1])),
        ({"persistent": True, "cluster": 2, "halved": True}, (5, 1, 1), ((10, 1, 1), 256, 800, [7, 5, 1, 1])),
        ({"persistent": True, "workload": [[1 << 20, 0]]}, (1024, 1, 1), ((396, 1, 1), 256, 800, [7, 1024, 1, 1])),
        ({"split": True, "workload": [[6, 0]]}, (3, 2, 1), ((21, 2, 1), 256, 800, [7])),
    ],
)
def test_the_driver_gets_the_shaped_grid(launched, metadata, grid, expected):
    assert launched(metadata, grid, len(expected[-1])) == expected


def test_too_many_persistent_programs_are_refused(launched):
    with pytest.raises(ValueError, match="too many for one launch"):
        launched({"persistent": True}, (2**30, 2, 1), 4)


def test_the_stages_behind_an_artifact_follow_what_it_gave_up_without_ptxas(monkeypatch):
    launch = all_cases()["benchmark.attention_4096_d64_one_loop"](Tensors())
    build = launch.kernel._prepare(launch.args, launch.meta, "sm_90a").build
    compilation = build.function, build.target, build.options
    monkeypatch.setattr(assembler, "assemble", lambda ptx, target: assembler.Assembled(b""))
    monkeypatch.setattr(variants, "_is_short_of_registers", lambda artifact, resident: True)
    artifact = BACKEND.compile(*compilation)
    monkeypatch.delattr(assembler, "assemble")
    assert to_text(BACKEND.stages_behind(artifact, *compilation).code.function) == artifact.asm["lanes"]
    assert to_text(BACKEND.stages(*compilation).code.function) != artifact.asm["lanes"]
