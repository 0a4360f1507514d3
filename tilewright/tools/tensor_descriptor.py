"""Tensor descriptors that are made on the host."""

from ..runtime.wrappers import TensorDescriptor

__all__ = ["TensorDescriptor"]
