"""What the tutorials share: where to run, and how to print a comparison of speeds."""

import tilewright as tw
from tilewright.runtime.targets import default_device, target_for

DEVICE = default_device()  # a GPU if there is one, unless TILEWRIGHT_TARGET names a target that it cannot run
TARGET = target_for(DEVICE)[1]
ON_GPU = DEVICE.type != "cpu"
SIMULATED = not ON_GPU and TARGET.name != "cpu"  # exact, but slow: the tutorials then use small sizes


def compare_speed(name, ours, theirs, *, bytes_moved=0, flops=0):
    if SIMULATED:
        print(f"{name}: not timed, because {TARGET.name} is simulated")
        return
    work, unit = (bytes_moved / 1e9, "GB/s") if bytes_moved else (flops / 1e9, "GFLOP/s")
    mine, other = (work / tw.testing.do_bench(call, return_mode="median") * 1e3 for call in (ours, theirs))
    print(f"{name:42} Tilewright {mine:9,.1f}   PyTorch {other:9,.1f} {unit:8} ratio {mine / other:.2f}")
