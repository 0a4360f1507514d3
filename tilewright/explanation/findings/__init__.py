"""A kernel's faults, each with what to change, ranked by what the cost model thinks that it costs.

A detector names *suspects*, and says for each how the model of the launch would look without it. Only those that then
save much of the time are findings, so a fault that something else hides is not reported.

Advice must be safe to follow blindly. It never suggests a promise to the compiler, such as `tl.multiple_of`, since a
false one gives wrong results. Where it changes rounding, it says so.
"""

from .evidence import Evidence
from .ranking import Finding, findings_in

__all__ = ["Evidence", "Finding", "findings_in"]
