"""The log to which a kernel with `print` or `assert` writes, and the host's reading of it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ...compiler.ir.numbers import Array
from ..reports import Site, report

# In 64-bit words: how many the printed records take; how many lanes failed an assertion, then the first one's record;
# and the printed records.
USED, FAILURE, FIRST_RECORD, LOG_WORDS = 0, 1, 6, 1 << 21


def replay(log: Array, sites: Sequence[Site]) -> None:
    at = FIRST_RECORD
    while at < LOG_WORDS and log[at]:
        site = sites[log[at] - 1]
        report(site, log[at + 1 :].ctypes.data)
        at += 4 + site["rank"] + len(site["dtypes"])
    if at < FIRST_RECORD + log[USED]:
        warnings.warn(f"a launch printed more than fits in {8 * LOG_WORDS >> 20} MiB; the rest is lost", stacklevel=2)
    if log[FAILURE]:
        report(sites[log[FAILURE + 1] - 1], log[FAILURE + 2 :].ctypes.data)
