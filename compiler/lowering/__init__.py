"""Block IR with layouts to lane IR. Each module adds one family of operations to the class before it, and a back end
subclasses the last, `Lowering`, to use its own instructions."""

from .rings import Rings as Lowering

__all__ = ["Lowering"]
