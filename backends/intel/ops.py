"""Intel's own operations."""

from __future__ import annotations

from ...compiler.ir import Effect, declared_types, define

# Block dialect. The operands are those of a `Surface`, then for a store the tile. `copy` is a `BlockCopy`, and `layout`
# is its layout.
define("xe.tile_load", declared_types, effect=Effect.READ)
define("xe.tile_store", declared_types, effect=Effect.WRITE)
define("xe.tile_prefetch", declared_types, effect=Effect.WRITE)  # `size` is (rows, bytes in each)

# Lane dialect.
define("xe.dpas", lambda op: [op.operands[2].type], effect=Effect.READ)  # see MmaAtom
# (base, width, height, pitch, x, y), then for a write the registers: one built-in, which `atom` or `builtin` names.
define("xe.block_read", declared_types, effect=Effect.READ)
define("xe.block_write", declared_types, effect=Effect.WRITE)
define("xe.block_prefetch", declared_types, effect=Effect.WRITE)
