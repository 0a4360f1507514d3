"""Host-side helpers, under the names that Triton gives them."""

from . import ragged_tma, tensor_descriptor

__all__ = ["ragged_tma", "tensor_descriptor"]
