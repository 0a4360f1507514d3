"""The loop scheduler: software pipelining, which starts a loop's loads some iterations before their tiles are used.

dependences.py   whether a load may start early: the one test that every schedule asks
addressing.py    the slice of a loop that its addresses come from
plan.py          which loads go ahead, how far, and whether through a ring or in registers
expand.py        writes the prologue, the steady state and the epilogue of a plan
operands.py      which loads are a dot's operands, and the ring that holds them
load_motion.py   hoists the loads that need no schedule, since they never change
packing.py       runs several tiny programs in one workgroup
async_copies.py  keeps the copies into a ring wide and small
"""
