"""Block IR with layouts to lane IR.

`context.py` has `Lowering`: the state, the table of rules, and the hooks. Each other module has the rules of one family
of operations, as plain functions.
"""

from .context import Lowering

__all__ = ["Lowering"]
