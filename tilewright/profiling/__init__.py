"""`tilewright profile`: each kernel's time on the real device, and its bandwidth and FLOP/s beside the device's limits.

`recording.py` watches the launches and `clocks.py` times them. `counting_kernel.py` derives from each kernel another
that counts its work, which `work.py` runs. `limits.py` measures the device, and `report.py` puts these together.
"""
