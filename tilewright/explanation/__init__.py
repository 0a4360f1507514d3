"""`tw.explain`: what the compiler made of each kernel that some code launches, beside the kernel's source."""

from .recording import Explanation, explain

__all__ = ["Explanation", "explain"]
