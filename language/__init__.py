"""What a kernel may say: the names and behaviour of `triton.language`, from 3.6 to 3.9."""

# ruff: noqa: F403

import typing as _typing

from . import core as core
from . import extra as extra
from . import math as math
from . import random as random
from . import standard as standard
from . import target_info as target_info
from .core import *

if not _typing.TYPE_CHECKING:  # which reads the imports above instead
    __all__ = ["core", "extra", "random", "standard", "target_info", *(n for n in vars(core) if n[0].isalpha())]
    __all__.remove("extern_elementwise")  # it is here only to say why it is refused
