"""`tl.extra`: libdevice, and the names that Triton keeps under each vendor. Every path works on every target."""

from . import cuda, hip, intel, libdevice, xpu

__all__ = ["cuda", "hip", "intel", "libdevice", "xpu"]
