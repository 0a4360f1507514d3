"""Gives every tile its layout: rematerialises free tiles in each layout that wants them, and converts the others.

    %rows = arange size=64                %rows in <the load's> = arange size=64
    %a = load (%p + %rows)                %loaded in <the load's> = load (%p + %rows)
    %d = dot %a, %b, %c            →      %a: shared<…> = convert %loaded
    store (%q + %rows), %d                %d in <the dot's> = dot %a, %b, %c
                                          %again in <the dot's> = arange size=64
                                          store (%q + %again), %d

It assumes that a free tile has the same bits in each layout, so a product that is built twice is never fused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..ir import Block, Function, Op, Rewriter, Stage, Value, Words, compiler_pass
from ..ir.effects import CONTROL_FLOW, carried_groups
from ..ir.remarks import because
from ..layout.accesses import why_narrow
from ..layout.bits import powers_below
from ..layout.choice import LayoutChoice, dot_layout
from ..layout.hardware import Hardware
from ..layout.mma import SCALES
from ..layout.registers import Layout
from ..layout.rules import backward, forward, workable
from ..layout.shared import WIDEST_ACCESS, SharedLayout, in_order
from .dead_code import remove_dead_code

AnyLayout = Layout | SharedLayout | None  # None for a scalar
_MOST_OPERAND_BYTES = 2048  # in a thread; these spill already, and more would take minutes to compile
_SPOKEN = {
    "for": "loop",
    "while": "loop",
    "if": "branch",
    "ring.async_copy": "load",
    "row.load": "load",
    "row.store": "store",
    "ring.write": "dot",
    "ring.hand_over": "dot",
    "reduce": "reduction",
    "atomic_cas": "atomic",
}
_CALLED_SO = ("dot", "load", "store", "atomic", "scan", "gather", "histogram")  # in the language too


class _Assigner(Rewriter):
    """Each version of a tile is built right after the original, so that one conversion serves all of its users."""

    def __init__(self, function: Function, hardware: Hardware) -> None:
        super().__init__(function)
        self.hardware, self.choice = hardware, LayoutChoice(function, hardware)
        self.wanted: defaultdict[Value, dict[AnyLayout, Op]] = defaultdict(dict)
        self.versions: dict[tuple[Value, AnyLayout], Value] = {}
        self.plans: dict[Op, tuple[list[AnyLayout], list[AnyLayout]]] = {}
        self.yielded: dict[Block, list[AnyLayout]] = {}
        self.team = hardware.team  # of the partition that is being planned or built
        self.teams = {
            region: replace(hardware.team, subgroups=subgroups)
            for op in function.body.ops
            if op.name == "partitions"
            for region, subgroups in zip(op.regions, op.attrs["subgroups"])
        }
        self._plan(function.body)

    @contextmanager
    def _team_of(self, block: Block) -> Iterator[None]:
        outer, self.team = self.team, self.teams.get(block, self.team)
        yield
        self.team = outer

    def home(self, value: Value) -> AnyLayout:
        return self.choice[value] if self.choice.is_placed(value) else self.choice.shared.get(value)

    def _want(self, values: Sequence[Value], layouts: Sequence[AnyLayout], user: Op) -> None:
        for value, layout in zip(values, layouts, strict=True):
            if value.shape:
                self.wanted[value].setdefault(layout, user)

    def _plan(self, block: Block) -> None:
        """Backwards, so that a free tile knows all the layouts asked of it before it asks its own operands."""
        for op in reversed(block.ops):
            if op.results and op.results[0] in self.choice.free:
                for layout in self.wanted[op.result] if op.operands and op.result.shape else ():
                    source = backward(op, self._in_registers(op.result, layout))
                    self._want(op.operands, [source] * len(op.operands), op)
                continue
            self.plans[op] = self._layouts(op)
            self._want(op.operands, self.plans[op][0], op)
            if op.name in (*CONTROL_FLOW, "partitions"):
                for n, region in enumerate(op.regions):
                    self.yielded[region] = [None] if op.name == "while" and n == 0 else self.plans[op][1]
                    self._want(region.yields, self.yielded[region], op)
                    with self._team_of(region):
                        self._plan(region)

    def _in_registers(self, value: Value, layout: AnyLayout) -> Layout:
        """`layout` itself, or a good one from which to write it or into which to read it."""
        if isinstance(layout, Layout):
            return layout
        assert layout
        axis = layout.inner_axis % len(value.shape)
        return self.team.coalesced(value.shape, axis, WIDEST_ACCESS // value.dtype.itemsize)

    def _layouts(self, op: Op) -> tuple[list[AnyLayout], list[AnyLayout]]:
        """Those that an operation takes its operands in, and gives its results in."""
        choice, homes = self.choice, [self.home(value) for value in op.results]
        if op.name in CONTROL_FLOW:
            groups = [] if op.name == "if" else carried_groups(op)
            return [*[None] * (len(op.operands) - len(groups)), *(self.home(g[1][0]) for g in groups)], homes
        if op.name == "dot":
            layout = dot_layout(op, choice.team(op))
            scales = [self._dot_scale(op, name, scale) for name, scale in zip(SCALES, op.operands[3:])]
            return [self._dot_operand(op, "a"), self._dot_operand(op, "b"), layout, *scales], [layout]
        if op.name in ("ring.read", "ring.write"):
            layout = op.attrs.get("layout") or choice[op]
            return [*[layout] * (len(op.operands) - 1), self.home(op.tile)], [layout] * len(homes)
        if pinned := op.attrs.get("layout"):
            tiles: list[AnyLayout] = [pinned if value.shape else None for value in op.operands]
            return [*tiles[:-1], self.home(op.tile)] if op.name == "ring.async_copy" else tiles, [pinned] * len(homes)
        if op.name == "gather":
            whole = in_order(op.source.shape, powers_below(op.source.type.numel))
            source = whole if self.function.allows("whole-tiles") else self._in_registers(op.source, whole)
            return [source, choice[op]], homes
        if op.attrs.get("passes_through"):
            return [*homes, *map(self.home, op.operands[len(homes) :])], homes
        if op.name == "join" and not op.operands[0].shape:
            return [None, None], [choice[op.result].renamed(op.result.shape, lambda bit: 0)]
        if not choice.is_placed(op):
            return [self.home(value) for value in op.operands], homes
        layout = choice.access_layout(op) if op in choice.accesses else workable(op, choice[op])
        operands: list[AnyLayout] = [layout if value.shape else None for value in op.operands]
        if op.name == "ring.async_copy":
            operands[-1] = self.home(op.operands[-1])
        return operands, [home and (forward(op, layout) or home) for home in homes]

    def _dot_operand(self, dot: Op, operand: str) -> AnyLayout:
        """In registers if it is in the right subgroups already; otherwise it passes through shared memory anyway."""
        value, mma, hardware = dot.operands["ab".index(operand)], dot.attrs["mma"], self.hardware
        home, rank = self.home(value), len(value.shape)
        in_registers = mma.layout(operand) if mma and getattr(mma.atom, operand) else None
        chosen = dot.attrs.get(f"{operand}_in_registers")  # by the back end, if it is not None
        if in_registers and (chosen or not isinstance(home, SharedLayout) and self._saves_shared_memory(dot)):
            return in_registers
        near = home is None or isinstance(home, Layout) and in_registers and home.subgroups == in_registers.subgroups
        if in_registers and near and chosen is None:
            if home in (None, in_registers) or not (value.op and value.op.name == "load"):
                return in_registers
        along_k = rank - 1 if operand == "a" else rank - 2
        axes = [max((along_k, 2 * rank - 3 - along_k), key=home.run)] if isinstance(home, Layout) else []
        options = [hardware.shared_layout(value.shape, value.dtype.itemsize, axis) for axis in axes]
        for layout in [home] if isinstance(home, SharedLayout) else options:
            if not mma or hardware.reads_in_place(mma, operand, layout):
                return layout
        if in_registers and isinstance(home, SharedLayout):
            return in_registers
        return hardware.shared_layout(value.shape, value.dtype.itemsize, along_k)

    def _saves_shared_memory(self, dot: Op) -> bool:
        """Whether its operands wait in registers, which they reach through shared memory a part at a time."""
        mma = dot.attrs["mma"]
        if self.function.allows("whole-tiles") or not (mma.atom.a and mma.atom.b):
            return False
        held = mma.layout("a").count * dot.a.dtype.itemsize + mma.layout("b").count * dot.b.dtype.itemsize
        return held <= _MOST_OPERAND_BYTES

    def _dot_scale(self, dot: Op, name: str, scale: Value) -> AnyLayout:
        """In registers; or for an atom that has no fragment for it, in shared memory."""
        if getattr(dot.attrs["mma"].atom, name):
            return dot.attrs["mma"].layout(name)
        home = self.home(scale)
        return home if isinstance(home, SharedLayout) else in_order(scale.shape, powers_below(scale.type.numel))

    def get(self, values: Sequence[Value], layouts: Sequence[AnyLayout]) -> list[Value]:
        return [self.versions[value, layout] if value.shape else self[value] for value, layout in zip(values, layouts)]

    def _convert(self, value: Value, layout: AnyLayout, user: Op) -> Value:
        if value.layout == layout:
            return value
        if isinstance(layout, SharedLayout) and isinstance(value.layout, SharedLayout):
            old, new = (side.inner_axis % len(value.shape) for side in (value.layout, layout))
            between = self._in_registers(value, value.layout)
            if old != new:
                between = self.team.transposing(value.shape, old, new, WIDEST_ACCESS // value.dtype.itemsize)
            value = self._convert(value, between, user)
        reason = _why_converted(value, layout, user, self.hardware.words)
        if user.location and self.location and user.location.user.line != self.location.user.line:
            reason += f" on line {user.location.user.line}"
        self.function.remark("conversion", reason, self.location)
        in_shared = isinstance(layout, SharedLayout)
        converted = self.op("convert", value, space="shared") if in_shared else self.op("convert", value)
        converted.layout = layout
        return converted

    def _publish(self, old: Value, new: Value, layout: AnyLayout) -> None:
        self.mapping[old], new.layout = new, layout
        for wanted, user in self.wanted[old].items():
            self.versions[old, wanted] = self._convert(new, wanted, user)

    def copy_region(self, block: Block) -> Block:
        def build(*args: Value) -> list[Value]:
            for old, new in zip(block.args, args):
                self._publish(old, new, self.home(old))
            self.copy_ops(block.ops)
            return self.get(block.yields, self.yielded.get(block, ()))

        with self._team_of(block):
            return self.region([arg.type for arg in block.args], build)

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.plans:
            return self._build_free(op)
        operand_layouts, result_layouts = self.plans[op]
        regions = op.regions if op.name in ("reduce", "scan") else [self.copy_region(r) for r in op.regions]
        attrs = {**op.attrs, **self._access_attributes(op, operand_layouts)}
        if op.name in ("ring.wait", "ring.held"):
            attrs["space"] = op.attrs["ring"].space
        results = self.emit(op.name, *self.get(op.operands, operand_layouts), regions=regions, **attrs).results
        for old, new, layout in zip(op.results, results, result_layouts):
            self._publish(old, new, layout)
        return results

    def _build_free(self, op: Op) -> Sequence[Value]:
        if not op.result.shape:
            return self.emit(op.name, *self.mapped(op.operands), **op.attrs).results
        attrs = op.attrs
        if op.name == "mul" and op.result.dtype.is_floating() and len(self.wanted[op.result]) > 1:
            attrs = {**attrs, "exact": True}  # or one copy might be fused into a sum, and disagree with another
        for wanted, user in self.wanted[op.result].items():
            layout = self._in_registers(op.result, wanted)
            operands = self.get(op.operands, [backward(op, layout)] * len(op.operands)) if op.operands else []
            built = self.emit(op.name, *operands, **attrs).result
            built.layout = layout
            self.versions[op.result, wanted] = self._convert(built, wanted, user)
        return op.results

    def _access_attributes(self, op: Op, layouts: Sequence[AnyLayout]) -> dict[str, int]:
        if op not in self.choice.accesses or not isinstance(layouts[0], Layout):
            return {}
        access = self.choice.accesses[op]
        width, cause = access.width(layouts[0]), why_narrow(op, access, self.choice.facts)
        if width < access.widest:
            own = f"each thread holds only {width} adjacent element{'s' * (width > 1)}"
            small = "; a larger tile or fewer warps would give it more"
            cause = own + (small if layouts[0].count == width else ", to suit what uses the tile")
        text = f"{_SPOKEN.get(op.name, op.name)} moves {width * access.itemsize} bytes at a time"
        if op.name != "prefetch":
            self.function.remark("access", because(text, cause) if cause else text, op.location)
        return {"axis": access.axis, "width": width}


def _in_users_words(op: Op) -> str:
    if op.name in (*_SPOKEN, *_CALLED_SO):
        return f"the {_SPOKEN.get(op.name, op.name)}"
    return op.location.quoted("its next use") if op.location else "its next use"


def _why_converted(value: Value, layout: AnyLayout, user: Op, words: Words) -> str:
    name, tile = _in_users_words(user), value.dtype.with_shape(value.shape)
    if isinstance(layout, SharedLayout):
        return f"{tile} is written to shared memory, from where it is read by {name}"
    if isinstance(value.layout, SharedLayout):
        return f"{tile} is read from shared memory into registers, for {name}"
    assert layout
    route = "lanes" if value.layout.subgroups == layout.subgroups else f"{words.subgroup}s, through shared memory"
    return f"{tile} moves between {route}, because another layout suits {name}"


@compiler_pass
def assign_layouts(function: Function, hardware: Hardware) -> Function:
    """Afterwards each tile has a `layout` and a type that says which memory it is in, and each access to a tile has
    the attributes `axis` and `width`."""
    return remove_dead_code(replace(_Assigner(function, hardware).run(), stage=Stage.LAYOUTS))
