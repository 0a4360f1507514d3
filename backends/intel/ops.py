"""Intel's own operations."""

from __future__ import annotations

from ...compiler.ir import Effect, define

# Lane dialect.
define("xe.dpas", lambda op: [op.operands[2].type], effect=Effect.READ)  # see MmaAtom
