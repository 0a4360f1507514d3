"""What a kernel may say: the names and behaviour of `triton.language` 3.6."""

# ruff: noqa: F401, F403

from . import core, extra, math, random, standard, target_info
from .core import *
