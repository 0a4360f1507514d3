"""The matrix instructions' layouts, in the compiler's tables and in the simulator, against AMD's and Triton's."""

import json
from pathlib import Path

import numpy as np
import pytest

from tilewright.backends.amd.matrix.atoms import matrix_atoms
from tilewright.backends.amd.models import model_of
from tilewright.backends.amd.targets import TARGET_NAMES, by_name

TABLES = Path(__file__).resolve().parents[4] / "shared/hardware/amd_matrix_layouts.json"
# What Triton 3.6 gives for A and C of an AMDMFMALayout(version=4) of size × size × k (`to_linear_layout`): the k of
# each register bit, and of each lane bit beyond the rows'; then likewise C's rows. Its B is A transposed.
_C16, _C32 = ([1, 2], [4, 8]), ([1, 2, 8, 16], [4])
TRITON_CDNA4 = {
    (16, 32): (([1, 2, 4], [8, 16]), _C16),
    (32, 16): (([1, 2, 4], [8]), _C32),
    (16, 64): (([1, 2, 4, 8], [16, 32]), _C16),
    (32, 32): (([1, 2, 4, 8], [16]), _C32),
    (16, 128): (([1, 2, 4, 8, 16], [32, 64]), _C16),
    (32, 64): (([1, 2, 4, 8, 16], [32]), _C32),
}


def table(registers, lanes):
    """[lane][slot] -> [row, column], from the step of each bit."""

    def sums(steps):
        return (np.arange(1 << len(steps))[:, None] >> np.arange(len(steps)) & 1) @ np.reshape(steps, (-1, 2))

    return (sums(lanes)[:, None] + sums(registers)).astype(int).tolist()


def compiled_tables(atom):
    return [table(fragment.registers, fragment.lanes) for fragment in (atom.a, atom.b, atom.c)]


def simulated_tables(atom, target):
    wave, size = model_of(target.family.name, target.subgroup_size), atom.shape[0]
    k = wave.depths(np.arange(1 << len(atom.a.registers))[:, None], size, atom.dtypes[0]).T
    m = wave.rows(np.arange(1 << len(atom.c.registers))[:, None], size, atom.dtypes[2]).T
    across = (wave.lane % size)[:, None]
    return [np.stack(np.broadcast_arrays(*pair), -1).tolist() for pair in ((across, k), (k, across), (m, across))]


@pytest.mark.skipif(not TABLES.exists(), reason="needs the output of AMD's Matrix Instruction Calculator")
@pytest.mark.parametrize("name", TARGET_NAMES)
def test_every_atom_equals_its_published_layout_lane_by_lane(name):
    published, target = json.loads(TABLES.read_text()), by_name(name)
    architecture = published["architectures"][target.family.name.replace("cdna4", "cdna3")]
    known = {entry["name"]: entry for entry in architecture["instructions"] if entry["wave"] == target.subgroup_size}
    atoms = [atom for atom in matrix_atoms(target) if name != "gfx950" or atom.name in known]
    assert len(atoms) >= 4
    for atom in atoms:
        entry = known[atom.name]
        expected = [published["tables"][entry[operand]] for operand in ("A", "B", "CD")]
        assert atom.shape == (entry["m"], entry["n"], entry["k"]), atom
        assert compiled_tables(atom) == expected, atom
        assert simulated_tables(atom, target) == expected, atom


def test_the_atoms_that_gfx950_adds_equal_tritons_layouts():
    target, older = by_name("gfx950"), {atom.name for atom in matrix_atoms(by_name("gfx942"))}
    added = [atom for atom in matrix_atoms(target) if atom.name not in older]
    assert {atom.shape[1:] for atom in added} == set(TRITON_CDNA4)
    for atom in added:
        first = [(0, 1 << n) for n in range(atom.shape[0].bit_length() - 1)]
        b, c = (
            table([(step, 0) for step in registers], first + [(step, 0) for step in lanes])
            for registers, lanes in TRITON_CDNA4[atom.shape[1:]]
        )
        expected = [np.flip(b, -1).tolist(), b, c]
        assert compiled_tables(atom) == expected, atom
        assert simulated_tables(atom, target) == expected, atom
