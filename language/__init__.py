"""What a kernel may say: the names and behaviour of `triton.language`, from 3.6 to 3.9."""

# ruff: noqa: F401, F403

from . import core, extra, math, random, standard, target_info
from .core import *

__all__ = ["core", "extra", "random", "standard", "target_info", *(n for n in vars(core) if n[0].isalpha())]
__all__.remove("extern_elementwise")  # it is here only to say why it is refused
