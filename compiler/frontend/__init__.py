"""Python source to block IR."""

from .dependencies import Dependency
from .kernel import Known, trace
from .statements import is_constexpr

__all__ = ["Dependency", "Known", "is_constexpr", "trace"]
