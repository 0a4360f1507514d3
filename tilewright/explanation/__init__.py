"""`tw.explain`: what bounds each kernel that some code launches, what to change, and what the compiler made of it."""

from .recording import Explanation, explain

__all__ = ["Explanation", "explain"]
