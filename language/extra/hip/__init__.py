"""`tl.extra.hip`."""

from ..vendors import libdevice_under, num_threads, num_warps

libdevice = libdevice_under(__name__)

__all__ = ["libdevice", "num_threads", "num_warps"]
