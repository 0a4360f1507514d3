"""Python source to block IR."""

from .kernel import Dependency, Known, trace
from .statements import is_constexpr

__all__ = ["Dependency", "Known", "is_constexpr", "trace"]
