"""Host-side helpers, under the names that Triton gives them."""

from . import tensor_descriptor

__all__ = ["tensor_descriptor"]
