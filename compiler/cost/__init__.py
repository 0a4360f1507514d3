"""The cost model: what a choice would take of a GPU. Its figures all come from the back end's `Chip`.

Before there is code, the passes ask `registers.py` what tiles hold, `residency.py` how many programs then fit a
multiprocessor, `subgroups.py` how many threads each should have, `rings.py` how deep its rings should be, `tiles.py`
what an operation costs in a layout, and `workload.py` how many bytes a program moves.

For finished code, `prediction.py` gives a launch's time: `sampling.py` finds how often each part runs,
`instructions.py` what it becomes, `traffic.py` which memory serves it, and `latency.py` how long it waits.
"""
