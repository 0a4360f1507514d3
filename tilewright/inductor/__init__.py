"""`torch.compile(model, backend="tilewright")`: Inductor fuses the graph, and Tilewright compiles what it generates.

The way of a graph:

    graphs.py, overrides.py, choices.py          run Inductor, so that its code imports `prelude` in place of Triton
    corrections.py                               mend the few faults of what it writes for Triton
    wide_products.py                             save the kernels that would only widen a product's result
    prelude.py, helpers.py, online_softmax.py    what that code imports
    description.py, configurations/              what Inductor says of a kernel, and the block sizes that we try for it
    kernel.py, tuning.py, launcher.py            compile it, choose among those, and launch it
    kernel_benchmarks.py                         time it, in the scripts that Inductor writes on request
"""

import torch

from ..runtime.pytorch import internals
from .graphs import Backend

__all__ = ["backend"]

backend = Backend()

# An installed package is found through its entry point. This serves one that is only on the path.
if backend.__name__ not in torch.compiler.list_backends():
    internals.register_backend(backend, name=backend.__name__)
