"""DPAS and the 2D block copies as a SPIR-V library, for a device that lacks them.

It is written from Intel's specifications, and shares no table with the compiler or the simulator.
"""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tilewright.backends.intel.codegen import spirv
from tilewright.compiler.llvm.writer import Typed, Writer

LANES = 16
IMPORT = re.compile(r"^declare spir_func (.+) @(_Z\d+intel_sub_group\w+)\((.*)\)", re.MULTILINE)


class Library(Writer):
    def i32(self, number):
        return Typed("i32", str(number))

    def builtin(self, symbol, *args):
        self.declarations[symbol] = f"declare spir_func i32 @{symbol}({', '.join(arg.type for arg in args)}) convergent"
        return self.call("i32", symbol, *args, flags="spir_func ")

    def repeat(self, count, carried, body):
        """A real loop, since the runtime takes minutes over a matmul in which these are unrolled."""
        self.line("br label %head")
        self.start_block("head")
        self.line("%n = phi i32 [0, %entry], [%following, %tail]")
        self.line(f"%carried = phi {carried.type} [{carried.name}, %entry], [%result, %tail]")
        result = body(Typed("i32", "%n"), Typed(carried.type, "%carried"))
        self.line("br label %tail")
        self.start_block("tail")
        self.line(f"%result = freeze {result}")
        self.line("%following = add i32 %n, 1")
        self.line(f"br {self.pure('i1', f'icmp ult i32 %following, {count}')}, label %head, label %done, !llvm.loop !0")
        self.start_block("done")
        return result

    def divmod(self, value, divisor):
        return self.binary("udiv", value, divisor), self.binary("urem", value, divisor)

    def moved(self, pointer, offset):
        """By way of an integer, so that the parameter stays a pointer to bytes, as it is in the kernel's import."""
        address = self.binary("add", self.convert("ptrtoint", pointer, "i64"), self.convert("sext", offset, "i64"))
        return self.convert("inttoptr", address, pointer.type)

    def word(self, vector, index):
        item = self.pure(vector.type[:-1].split()[-1], f"extractelement {vector}, {index}")
        return self.convert("zext" if item.type == "i16" else "bitcast", item, "i32")

    def number(self, word, part, kind):
        """One of the elements that are packed in a word."""
        word = self.binary("lshr", word, self.binary("mul", part, 8 if kind in ("i8", "u8") else 16))
        if kind in ("i8", "u8"):
            return self.convert("sext" if kind == "i8" else "zext", self.convert("trunc", word, "i8"), "i32")
        if kind == "f16":
            return self.convert("fpext", self.convert("bitcast", self.convert("trunc", word, "i16"), "half"), "float")
        bits = self.binary("shl", word, 16) if kind == "bf16" else self.binary("and", word, -(1 << 13))
        return self.convert("bitcast", bits, "float")

    def dpas(self, name, a, b, c):
        a_kind, b_kind, depth = re.search(r"group_(\w+)_(\w+)_matrix_mad_k(\d+)", name).groups()
        depth, prefix, element = int(depth), "f" * ("float" in c.type), c.type[:-1].split()[-1]

        def term(n, c):
            m, k = self.divmod(n, depth)
            word, a_part = self.divmod(n, 2 if depth == 32 else 1)
            register, lane = self.divmod(word, LANES)
            of_a = self.builtin("_Z30__spirv_GroupNonUniformShuffleiij", self.i32(3), self.word(a, register), lane)
            register, b_part = self.divmod(k, depth // 8)
            factors = self.number(of_a, a_part, a_kind), self.number(self.word(b, register), b_part, b_kind)
            total = self.effect(element, f"extractelement {c}, {m}")
            total = self.binary(f"{prefix}add", total, self.binary(f"{prefix}mul", *factors))
            return self.effect(c.type, f"insertelement {c}, {total}, {m}")

        return self.repeat(8 * depth, c, term)

    def block_copy(self, name, base, width, height, pitch, corner, array=None):
        kind, *numbers = re.search(r"block_(\w+?)_(\d+)b_(\d+)r(\d+)x(\d)c", name).groups()
        bits, rows, columns, blocks = map(int, numbers)
        type, each, together = f"i{bits}", rows * columns // LANES, max(1, columns // LANES)

        def move(n, unused):
            block, within = self.divmod(n, each)
            register, part = self.divmod(within, together)
            place = self.binary("mul", self.binary("add", self.binary("mul", register, LANES), lane), together)
            row, column = self.divmod(self.binary("add", place, part), columns)
            row, column = (lane, within) if kind == "read_transpose" else (row, column)
            y = self.binary("add", row, self.word(corner, self.i32(1)))
            x = self.binary("add", self.binary("mul", block, columns), self.word(corner, self.i32(0)))
            x = self.binary("mul", self.binary("add", x, column), bits // 8)
            tests = (self.pure("i1", f"icmp ult {value}, {limit.name}") for value, limit in ((x, width), (y, height)))
            offset = self.binary("add", self.binary("mul", y, pitch), x)
            theirs, own = self.moved(base, offset), self.moved(array, self.binary("mul", n, bits // 8))
            theirs = self.effect(base.type, f"select {self.binary('and', *tests)}, {theirs}, {outside}")
            source, sink = (own, theirs) if kind == "write" else (theirs, own)
            self.line(f"store {self.effect(type, f'load {type}, {source}')}, {sink}")
            return unused

        if kind != "prefetch":
            lane = self.builtin("_Z27__spirv_GroupNonUniformIAddiii", self.i32(3), self.i32(2), self.i32(1))
            # Stands in for memory outside the surface. The one that is read is never written, and so holds zero.
            self.declarations["outside"] = "@outside = internal addrspace(1) global i32 0"
            outside = self.moved(Typed(base.type, "@outside"), self.i32(0))
            self.repeat(blocks * each, self.i32(0), move)


@cache
def definition(returns, name, types):
    library, parameters = Library(), [Typed(type, f"%p{n}") for n, type in enumerate(types.split(", "))]
    result = (library.dpas if "matrix_mad" in name else library.block_copy)(name, *parameters)
    library.line(f"ret {result or 'void'}")
    header = f"define spir_func {returns} @{name}({', '.join(map(str, parameters))}) convergent"
    return spirv.translate(library.module(header, ["!0 = !{!0, !1}", '!1 = !{!"llvm.loop.unroll.disable"}']))[0]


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
