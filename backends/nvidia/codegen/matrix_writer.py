"""Lane IR as LLVM for NVPTX: the tensor cores, and the copies that feed them."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

from ....compiler.ir import Effect, Function, Op, Value
from ....compiler.ir import types as t
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import Type
from ....compiler.llvm.registers import Registers, chunks
from ....compiler.llvm.writer import Typed
from ..targets import WARP
from .ptx import operand_list

if TYPE_CHECKING:
    from .writer import NvidiaWriter

RULES = Rules()


def hardware_addresses(w: NvidiaWriter, op: Op, addresses: Registers) -> list[tuple[Typed, str]]:
    """For each access, its register and the text of the constant that PTX adds to it."""
    offsets = op.attrs.get("offsets") or [0] * len(addresses)
    return [(write_nv_shared_address(w, op, [address])[0], f"+{offset}") for address, offset in zip(addresses, offsets)]


@RULES.on("nv.shared_address")
def write_nv_shared_address(w: NvidiaWriter, op: Op, offsets: Registers) -> Registers:
    w.declarations.setdefault("shared", w.declare_shared())
    base = w.convert("ptrtoint", Typed(w.shared_pointer, "@shared"), "i32")
    return [w.binary("add", base, offset) for offset in offsets]


def _as_words(w: NvidiaWriter, registers: Registers, dtype: Type) -> Registers:
    return registers if dtype is t.float64 else w.repacked(registers, dtype, t.int32)


@RULES.on("nv.mma")
def write_nv_mma(w: NvidiaWriter, op: Op, a: Registers, b: Registers, c: Registers, *scales: Registers) -> Registers:
    atom, results = op.attrs["atom"], []
    count = len(c) >> len(atom.c.registers)
    a, b, c = _as_words(w, a, op.a.dtype), _as_words(w, b, op.b.dtype), w.packed([op.c], [c])
    for at, (left, right, total, *words) in enumerate(zip(*(chunks(each, count) for each in (a, b, c, *scales)))):
        d, first, inputs = operand_list(0, len(total)), len(total), [*left, *right]
        factors = f"{operand_list(first, len(left))}, {operand_list(first + len(left), len(right))}"
        bytes_at = op.attrs.get("scale_bytes", ())[at::count]
        selected = "".join(f", ${first + len(inputs) + n}, {{{byte}, 0}}" for n, byte in enumerate(bytes_at))
        inputs += [word for (word,) in words]
        results += w.ptx(f"{atom.name} {d}, {factors}, {d}{selected};", *inputs, updated=total)
    return w.unpacked([op.c], results)[0]


def _matrices(w: NvidiaWriter, op: Op, count: int) -> str:
    return f"{op.name[3:]}.sync.aligned.m8n8.x{count}{'.trans' * op.attrs['transposed']}.shared.b16"


@RULES.on("nv.ldmatrix")
def write_nv_ldmatrix(w: NvidiaWriter, op: Op, addresses: Registers) -> Registers:
    count, words = op.result.type.numel * op.result.dtype.itemsize // 4 // len(addresses), []
    for address, offset in hardware_addresses(w, op, addresses):
        text = f"{_matrices(w, op, count)} {operand_list(0, count)}, [${count}{offset}];"
        words += w.ptx(text, address, outputs=["i32"] * count)
    return w.repacked(words, t.int32, op.result.dtype)


@RULES.on("nv.stmatrix")
def write_nv_stmatrix(w: NvidiaWriter, op: Op, addresses: Registers, values: Registers, mask: Registers) -> None:
    shares = chunks(_as_words(w, values, op.value.dtype), len(addresses))
    for (address, offset), words in zip(hardware_addresses(w, op, addresses), shares):
        w.ptx(f"{_matrices(w, op, len(words))} [$0{offset}], {operand_list(1, len(words))};", address, *words)


@RULES.on("nv.cp_async")
def write_nv_cp_async(w: NvidiaWriter, op: Op, pointers: Registers, masks: Registers, addresses: Registers) -> None:
    size = op.attrs["size"]
    for pointer, mask, (address, offset) in zip(pointers, masks, hardware_addresses(w, op, addresses)):
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0{offset}], [$1], {size}, $2;"
        w.ptx(text, address, pointer, w.binary("xor", mask, 1))  # true for zeros, with nothing read


@RULES.on("nv.cp_async_commit")
def write_nv_cp_async_commit(w: NvidiaWriter, op: Op) -> None:
    w.ptx("cp.async.commit_group;")


@RULES.on("nv.cp_async_wait")
def write_nv_cp_async_wait(w: NvidiaWriter, op: Op) -> None:
    w.ptx(f"cp.async.wait_group {op.attrs['pending']};")


@RULES.on("nv.proxy_fence")
def write_nv_proxy_fence(w: NvidiaWriter, op: Op) -> None:
    w.ptx("fence.proxy.async.shared::cta;")


@RULES.on("nv.global_proxy_fence")
def write_nv_global_proxy_fence(w: NvidiaWriter, op: Op) -> None:
    w.ptx("fence.proxy.async.global;")


def passing(w: NvidiaWriter, op: Op, text: str, operands: tuple[Registers, ...]) -> Registers | list[Registers]:
    words = w.packed(op.operands, operands)
    results = w.unpacked(op.results, w.ptx(text, updated=words))
    return results[0] if len(results) == 1 else results


@RULES.on("nv.wgmma_fence")
def write_nv_wgmma_fence(w: NvidiaWriter, op: Op, *operands: Registers) -> Registers | list[Registers]:
    return passing(w, op, "wgmma.fence.sync.aligned;", operands)


@RULES.on("nv.renew")
def write_nv_renew(w: NvidiaWriter, op: Op, *operands: Registers) -> Registers | list[Registers]:
    """Each lane takes its own registers by a shuffle, behind a branch that nearly every grid skips."""
    count = len(w.packed(op.operands, operands))
    shuffles = " ".join(f"shfl.sync.idx.b32 ${n}, ${n}, own, {WARP - 1}, -1;" for n in range(count))
    skip = "mov.u32 own, %nctaid.z; setp.ne.u32 usual, own, 65535; @usual bra.uni kept;"
    text = f"{{ .reg .b32 own; .reg .pred usual; {skip} mov.u32 own, %laneid; {shuffles} kept: }}"
    return passing(w, op, text, operands)


@RULES.on("nv.computed")
def write_nv_computed(w: NvidiaWriter, op: Op, *operands: Registers) -> None:
    w.ptx("", *w.packed(op.operands, operands))


@RULES.on("nv.wgmma_commit")
def write_nv_wgmma_commit(w: NvidiaWriter, op: Op) -> None:
    w.ptx("wgmma.commit_group.sync.aligned;")


@RULES.on("nv.wgmma_wait")
def write_nv_wgmma_wait(w: NvidiaWriter, op: Op, *operands: Registers) -> Registers | list[Registers]:
    return passing(w, op, f"wgmma.wait_group.sync.aligned {op.attrs['pending']};", operands)


def descriptor(w: NvidiaWriter, low: Typed, high: int) -> Typed:
    return w.convert("bitcast", w.vector([low, w.int32(high)]), "i64")


def continued_wgmmas(function: Function, users: Mapping[Value, list[Op]]) -> set[Op]:
    """Those whose result goes only into the next one's sum, with nothing but arithmetic between the two."""
    found = set()
    for block in function.body.blocks():
        steps = (op for op in block.ops if op.regions or op.effect is not Effect.NONE)
        for op, following in pairwise(steps):
            is_added_to = op.name == following.name == "nv.wgmma" and following.c is op.result
            if is_added_to and users[op.result] == [following]:
                found.add(op)
    return found


def _wgmma_text(op: Op, totals: int, first_input: int, inputs: int) -> str:
    """Its `totals` registers are the statement's first operands. B's descriptor is the last of its `inputs`."""
    atom, in_registers = op.attrs["atom"], op.attrs["a_high"] is None
    a = operand_list(first_input, inputs - 1) if in_registers else f"${first_input}"
    parts = [operand_list(0, totals), a, f"${first_input + inputs - 1}", str(int(op.attrs["accumulate"]))]
    parts += ["1", "1"] * atom.dtypes[2].is_floating()
    if atom.dtypes[0].bits == 16:
        parts += [str(int(flag)) for flag in op.attrs["transposed"][in_registers:]]
    return f"{atom.name} {', '.join(parts)};"


def _write_chain(w: NvidiaWriter, chain: list[tuple[Op, Registers]], totals: Registers) -> Registers:
    lines: list[str] = []
    inputs: Registers = []
    # Listed from the last instruction's, the inputs are computed in the order that LLVM gives separate statements.
    for op, own in reversed(chain):
        lines.insert(0, _wgmma_text(op, len(totals), len(totals) + len(inputs), len(own)))
        inputs += own
    text, (first, _) = "\n\t".join(lines), chain[0]
    if first.attrs["accumulate"]:
        return w.ptx(text, *inputs, updated=totals, writes_early=len(chain) > 1)
    return w.ptx(text, *inputs, outputs=[word.type for word in totals], writes_early=len(chain) > 1)


@RULES.on("nv.wgmma")
def write_nv_wgmma(w: NvidiaWriter, op: Op, a: Registers, b: Registers, c: Registers) -> Registers:
    """Instructions that add to one tile in turn become one statement, which the last of them writes. LLVM spends its
    time on the registers that pass in and out of statements, and an accumulator has up to 128."""
    a_high = op.attrs["a_high"]
    left = _as_words(w, a, op.attrs["atom"].dtypes[0]) if a_high is None else [descriptor(w, a[0], a_high)]
    w.wgmma_chain.append((op, [*left, descriptor(w, b[0], op.attrs["b_high"])]))
    if op in w.continued_wgmmas:
        return c
    chain, w.wgmma_chain = w.wgmma_chain, []
    return w.unpacked([op.c], _write_chain(w, chain, w.packed([op.c], [c])))[0]
