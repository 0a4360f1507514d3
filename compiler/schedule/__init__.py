"""The loop scheduler. From a loop's dependences it gives each operation a partition, which says who runs it, and a
lead, which says how many iterations ahead. A back end's `Hardware` says only which units it has.

dependences.py   whether a load may start early: the one test that every schedule asks
addressing.py    the slice of a loop that its addresses come from
operands.py      which loads are a dot's operands, and the ring that holds them

fetches.py       which loads go to a partition of producers
rendezvous.py    where the partitions wait for one another: at locks, counters and stores outside their loops
partition.py     splits a kernel into partitions

plan.py          which loads go ahead within a partition, how far, and where their tiles wait
pipelining.py    the schedule for such a plan
overlap.py       puts computation under dots, by the schedules of rotation.py and lookahead.py
stretches.py     what those ask of a block: its straight stretches, and its slices
expand.py        writes the prologue, the steady state and the epilogue of any schedule
waits.py         waits for each asynchronous dot as late as it can
slot_order.py    keeps a slot from being read once it has been given back

counted_loops.py turns a `while` that counts into a `for`
lifting.py       takes loads out of branches, for a plan's sake
async_copies.py  keeps the copies into a ring wide and small
packing.py       runs several tiny programs in one workgroup
"""
