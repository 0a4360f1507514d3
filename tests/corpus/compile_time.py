"""Compiles the corpus with this tree and with another, and compares the CPU time that they take.

Each tree has one process, and the two take turns at each case, so that both meet the same load on the machine. A
process's first compilation, which imports the compiler, is shown apart.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from .replay import ROOT, adopt, find_tree

_FIRST = "pointwise.write_kv_cache"


def _seconds(name, target):
    """From the source to the binary, with no cache. None if the tree refuses it."""
    from .cases import Tensors, all_cases

    launch = all_cases()[name](Tensors())
    start = time.process_time()
    try:
        launch.kernel.compile(*launch.args, target=target, **launch.meta)
    except Exception:
        return None
    return time.process_time() - start


def compare_times(against, names, targets):
    """Prints two lines for each target."""
    trees, context = (find_tree(against), ROOT), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        caches = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in trees]
        pools = [stack.enter_context(ProcessPoolExecutor(1, context, adopt, each)) for each in zip(trees, caches)]
        for target in targets:
            cases = dict.fromkeys((_FIRST, *names))
            first, *rest = ([pool.submit(_seconds, name, target).result() for pool in pools] for name in cases)
            if not (pairs := [pair for pair in rest if None not in pair]):
                print(f"{target}: no case that both trees compile")
                continue
            before, after = map(sum, zip(*pairs))
            mean = statistics.geometric_mean(new / old for old, new in pairs)
            print(
                f"{target}: {len(pairs)} cases take {after:.1f} s here and {before:.1f} s in {against}, "
                f"which is {after / before:.2f}; the geometric mean is {mean:.2f}"
            )
            if None not in first:
                print(f"{target}: a first compilation takes {first[1]:.2f} s here and {first[0]:.2f} s there")
