"""DPAS and the 2D block copies as a SPIR-V library, for a device that lacks them.

It is written from Intel's specifications, and shares no table with the compiler or the simulator.
"""

import re
import subprocess
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

from tilewright.backends.intel import spirv
from tilewright.compiler.llvm.writer import Typed, Writer

LANES = 16
IMPORT = re.compile(r"^declare spir_func (.+) @(_Z\d+intel_sub_group\w+)\((.*)\)", re.MULTILINE)


class Library(Writer):
    def i32(self, number):
        return Typed("i32", str(number))

    def builtin(self, symbol, *args):
        self.declarations[symbol] = f"declare spir_func i32 @{symbol}({', '.join(arg.type for arg in args)}) convergent"
        return self.call("i32", symbol, *args, pure=True, flags="spir_func ")

    def word(self, vector, index):
        item = self.pure(vector.type[:-1].split()[-1], f"extractelement {vector}, i32 {index}")
        return self.convert("zext" if item.type == "i16" else "bitcast", item, "i32")

    def number(self, word, part, kind):
        """One of the elements that are packed in a word."""
        if kind in ("i8", "u8"):
            byte = self.convert("trunc", self.binary("lshr", word, 8 * part), "i8")
            return self.convert("sext" if kind == "i8" else "zext", byte, "i32")
        word = self.binary("lshr", word, 16 * part)
        if kind == "f16":
            return self.convert("fpext", self.convert("bitcast", self.convert("trunc", word, "i16"), "half"), "float")
        bits = self.binary("shl", word, 16) if kind == "bf16" else self.binary("and", word, -(1 << 13))
        return self.convert("bitcast", bits, "float")

    def dpas(self, name, a, b, c):
        a_kind, b_kind, depth = re.search(r"group_(\w+)_(\w+)_matrix_mad_k(\d+)", name).groups()
        depth, prefix, element = int(depth), "f" * ("float" in c.type), c.type[:-1].split()[-1]
        for m in range(8):
            total = self.effect(element, f"extractelement {c}, i32 {m}")
            for k in range(depth):
                index, lane, part = {8: (m // 2, m % 2 * 8 + k, 0), 16: (m, k, 0), 32: (m, k // 2, k % 2)}[depth]
                word = self.builtin(
                    "_Z30__spirv_GroupNonUniformShuffleiij", self.i32(3), self.word(a, index), self.i32(lane)
                )
                index, b_part = divmod(k, depth // 8)
                factors = self.number(word, part, a_kind), self.number(self.word(b, index), b_part, b_kind)
                total = self.binary(f"{prefix}add", total, self.binary(f"{prefix}mul", *factors))
            c = self.effect(c.type, f"insertelement {c}, {total}, i32 {m}")
        return c

    def block_copy(self, name, base, width, height, pitch, corner, array=None):
        kind, *numbers = re.search(r"block_(\w+?)_(\d+)b_(\d+)r(\d+)x(\d)c", name).groups()
        bits, rows, columns, blocks = map(int, numbers)
        if kind == "prefetch":
            return
        lane, type, places = self.builtin("_Z22get_sub_group_local_idv"), f"i{bits}", []
        for block, n in product(range(blocks), range(rows * columns // LANES)):
            if kind == "read_transpose":
                row, column = lane, self.i32(n)
            elif columns == 8:
                row, column = self.binary("add", self.binary("lshr", lane, 3), 2 * n), self.binary("and", lane, 7)
            else:
                each = columns // LANES
                row, column = self.i32(n // each), self.binary("add", self.binary("mul", lane, each), n % each)
            places.append((row, self.binary("add", column, block * columns)))
        spare = self.effect("ptr", f"alloca {type}")  # stands in for memory outside the surface
        self.line(f"store {type} 0, {spare}")
        base, array, spare = (self.convert("ptrtoint", self.generic(p), "i64") for p in (base, array, spare))
        for n, (row, column) in enumerate(places):
            y = self.binary("add", row, self.word(corner, 1))
            x = self.binary("mul", self.binary("add", column, self.word(corner, 0)), bits // 8)
            inside = self.binary(
                "and", *(self.pure("i1", f"icmp ult {p}, {q.name}") for p, q in ((x, width), (y, height)))
            )
            x, y, step = (self.convert("sext", value, "i64") for value in (x, y, pitch))
            address = self.binary("add", base, self.binary("add", self.binary("mul", y, step), x))
            ends = self.pure("i64", f"select {inside}, {address}, {spare}"), self.binary("add", array, n * bits // 8)
            source, sink = (
                self.effect("ptr addrspace(4)", f"inttoptr {end} to ptr addrspace(4)")
                for end in ends[:: -1 if kind == "write" else 1]
            )
            self.line(f"store {self.effect(type, f'load {type}, {source}')}, {sink}")

    def generic(self, pointer):
        return self.convert("addrspacecast", pointer, "ptr addrspace(4)")


@cache
def definition(returns, name, types):
    library, parameters = Library(), [Typed(type, f"%p{n}") for n, type in enumerate(types.split(", "))]
    result = (library.dpas if "matrix_mad" in name else library.block_copy)(name, *parameters)
    library.line(f"ret {result or 'void'}")
    header = f"define spir_func {returns} @{name}({', '.join(map(str, parameters))}) convergent"
    return spirv.translate(library.module(header))[0]


def linked(artifact):
    """The kernel's own binary, with a definition for each of Intel's built-ins that it imports."""
    modules = [artifact.binary, *(definition(*found) for found in IMPORT.findall(artifact.asm["llir"]))]
    if len(modules) == 1:
        return artifact.binary
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{n}.spv") for n in range(len(modules))]
        for path, module in zip(paths, modules):
            path.write_bytes(module)
        output = Path(folder, "linked.spv")
        subprocess.run(["spirv-link", "--allow-partial-linkage", *paths, "-o", output], check=True)
        return output.read_bytes()
