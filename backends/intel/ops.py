"""Intel's own operations."""

from __future__ import annotations

from ...compiler.ir import Effect, Stage, declared_types, define, legalise, takes
from ...compiler.ir.effects import TOUCHES
from ...compiler.ir.schema import InstanceOf, Integers
from ...compiler.ir.stages import FROM_SCHEDULED
from ...compiler.ir.types import Type

# Block dialect. The operands are those of a `Surface`, and `layout` is the copy's.
_SURFACE = "base width height pitch left"
_COPY = {"copy": InstanceOf("BlockCopy"), "layout": InstanceOf("Layout")}
define("xe.tile_load", declared_types, takes(_SURFACE, **_COPY, type=Type), effect=Effect.READ)
define("xe.tile_store", declared_types, takes(f"{_SURFACE} value", **_COPY), effect=Effect.WRITE)
# `size` is (rows, bytes in each).
define("xe.tile_prefetch", declared_types, takes(_SURFACE, size=Integers), effect=Effect.WRITE)
legalise("xe.tile_load xe.tile_store xe.tile_prefetch", *FROM_SCHEDULED)

# Lane dialect.
define("xe.dpas", lambda op: [op.c.type], takes("a b c", atom=InstanceOf("MmaAtom")), effect=Effect.READ)
# Each is one built-in, which `atom` or `builtin` names.
_BLOCK, _ATOM = "base width height pitch x y", InstanceOf("BlockAtom")
define("xe.block_read", declared_types, takes(_BLOCK, **TOUCHES, atom=_ATOM, type=Type), effect=Effect.READ)
define("xe.block_write", declared_types, takes(f"{_BLOCK} value", **TOUCHES, atom=_ATOM), effect=Effect.WRITE)
define("xe.block_prefetch", declared_types, takes(_BLOCK, builtin=str), effect=Effect.WRITE)
legalise("xe.dpas xe.block_read xe.block_write xe.block_prefetch", Stage.LANES)
