"""The linked code object, against what LLVM's own linker makes of the same object."""

import re
import shutil
import subprocess

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.amd.artifact import machine_for
from tilewright.backends.amd.targets import TARGET_NAMES, by_name
from tilewright.compiler.llvm.toolchain import optimised_module


def run(tool, *args):
    path = shutil.which(f"{tool}-19") or pytest.skip(f"needs {tool}-19")
    done = subprocess.run([path, *map(str, args)], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return done.stdout


@tw.jit
def through_a_table(table, out, n):
    """A masked load through an unknown pointer refers to the code object's zeros, which needs relocations."""
    i = tl.arange(0, 256)
    row = tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + i, mask=i < n)
    tl.store(out + i, row - tl.sum(row))


def loaded_view(path):
    """What the file means once it is loaded: everything that depends on addresses is taken relative to a symbol."""
    data, elf = path.read_bytes(), run("llvm-readelf", "--file-header", "--segments", "--symbols", "--notes", path)
    segments = re.findall(r"LOAD +0x(\w+) 0x(\w+) \w+ 0x(\w+) \w+ (R..)", elf)
    rows = re.findall(r"\d+: (\w+) +(\d+) (FUNC|OBJECT) +(\w+ +\w+) +\d+ (\w[\w.]*)", elf)
    address, contents = {name: int(value, 16) for value, *_, name in rows}, {}
    for _, size, _, _, name in rows:
        for *numbers, permissions in segments:
            offset, start, length = (int(number, 16) for number in numbers)
            if start <= address[name] < start + length:
                contents[name] = permissions, bytearray(data[address[name] - start + offset :][: int(size)])
    kernel = "tw_through_a_table"
    descriptor, code = contents[f"{kernel}.kd"][1], contents[kernel][1]
    assert address[f"{kernel}.kd"] + int.from_bytes(descriptor[16:24], "little", signed=True) == address[kernel]
    assert address[kernel] % 256 == 0 and address[f"{kernel}.kd"] % 64 == 0
    descriptor[16:24] = bytes(8)
    return address, contents, code, sorted(row[1:] for row in rows), elf


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_the_code_object_agrees_with_llds(name, tmp_path):
    compiled, machine = through_a_table.compile(torch.int64, torch.float32, 8, target=name), machine_for(by_name(name))
    (tmp_path / "kernel.o").write_bytes(machine.emit_object(optimised_module(compiled.asm["llir"], machine)))
    (tmp_path / "ours").write_bytes(compiled.binary)
    run("ld.lld", "-shared", tmp_path / "kernel.o", "-o", tmp_path / "theirs")
    relocations = re.findall(
        r"^(\w+) +\w+ R_AMDGPU_REL32_(..) .* \+ (\w+)", run("llvm-readelf", "-r", tmp_path / "kernel.o"), re.M
    )
    assert {half for _, half, _ in relocations} == {"LO", "HI"}
    views = []
    for file in ("ours", "theirs"):
        address, contents, code, symbols, elf = loaded_view(tmp_path / file)
        for offset, half, addend in relocations:
            at = int(offset, 16)
            distance = address["zeros"] + int(addend, 16) - address["tw_through_a_table"] - at
            assert code[at : at + 4] == distance.to_bytes(8, "little", signed=True)[4 * (half == "HI") :][:4]
            code[at : at + 4] = bytes(4)
        header = re.findall(r"(?:OS/ABI|ABI Version|Type|Machine|Flags): .*", elf)
        views.append((contents, symbols, header, elf[elf.index("Displaying notes") :]))
    assert views[0] == views[1]
    assert "SYMTAB" in run("llvm-readelf", "--dynamic", "--hash-symbols", tmp_path / "ours")


# Releases of LLVM before 20 do not know gfx950.
@pytest.mark.parametrize("name", [name for name in TARGET_NAMES if name != "gfx950"])
def test_it_disassembles_to_the_listing(name, tmp_path):
    compiled = through_a_table.compile(torch.int64, torch.float32, 8, target=name)
    (tmp_path / "ours").write_bytes(compiled.binary)
    listing = run("llvm-objdump", "-d", *["--mattr=+wavefrontsize64"] * ("wave64" in name), tmp_path / "ours")
    expected = re.findall(r"^\t([a-z]\w+)", compiled.asm["amdgcn"], re.M)
    assert "<tw_through_a_table>:" in listing
    assert re.findall(r"^\t([a-z]\w+)", listing, re.M)[: len(expected)] == expected
