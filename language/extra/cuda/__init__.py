"""`tl.extra.cuda`."""

from ..vendors import gdc_launch_dependents, gdc_wait, globaltimer, libdevice_under, num_threads, num_warps, smid

libdevice = libdevice_under(__name__)

__all__ = ["gdc_launch_dependents", "gdc_wait", "globaltimer", "libdevice", "num_threads", "num_warps", "smid"]
