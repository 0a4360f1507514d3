"""Barriers, fences, and the instructions by which a warp's lanes exchange registers."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tilewright.compiler.evaluate.scheduler import Wait

from .accesses import SCOPES, SHARED_SPACES
from .decoding import LANE, TYPES, constant, rule
from .integers import LOGIC

_NAMED_BARRIERS = 16


@dataclass
class Meeting:
    """One use of a barrier."""

    threads: int | None = None  # None for all that have not exited
    arrived: int = 0
    told: object = 0
    is_over: bool = False


class ClusterBarrier:
    """Warps go by their numbers in the cluster. One that has exited counts as arrived."""

    def __init__(self):
        self.arrived, self.told, self.exited = defaultdict(set), defaultdict(int), set()  # the first two by phase


def _whole_warp(d, mask):
    d.collective()
    if not isinstance(mask, int) or mask % 2**32 != 2**32 - 1:
        d.refuse("there is no model of it for some of a warp's lanes")


@rule("bar", "barrier")
def named_barrier(d):
    waits, number = d.need("sync", "arrive") == "sync", d.uniform(d.operands[0], "u32")
    count = d.uniform(d.operands[1], "u32") if d.operands[1:] else lambda warp, lanes: None
    d.collective()
    d.allow("cta")

    def run(warp, lanes):
        block, name, threads = warp.block, number(warp, lanes), count(warp, lanes)
        if name >= _NAMED_BARRIERS or (threads or 0) % 32:
            raise d.fault(f"there is no barrier {name} of {threads} threads")
        if name not in block.meetings or block.meetings[name].is_over:
            block.meetings[name] = Meeting(threads)
        meeting = block.meetings[name]
        if meeting.threads != threads:
            raise d.fault(f"barrier {name} is in use with another count of threads")

        def is_over():
            meeting.is_over |= meeting.arrived >= (threads or 32 * block.live_warps)
            return meeting.is_over

        warp.before_signal()
        warp.lane_order.synchronise()
        meeting.arrived, meeting.told = meeting.arrived + 32, np.maximum(meeting.told, warp.clock.release())
        is_over()
        if waits:
            yield Wait(is_over, f"barrier {name} at line {d.instruction.line}, which too few reach", d.location)
            warp.clock.acquire(meeting.told)

    return run


@rule("bar.warp.sync")
def warp_barrier(d):
    _whole_warp(d, d.operands[0])
    return lambda warp, lanes: warp.lane_order.synchronise()


def _known_initialisations(warp):
    return (each for each in warp.block.initialisations.values() if warp.clock.known[each.warp] >= each.time)


@rule("barrier.cluster.arrive")
def arrive_in_cluster(d):
    is_relaxed = d.take("relaxed", "release") == "relaxed"
    d.collective()

    def run(warp, lanes):
        barrier, phase = warp.block.cluster_barrier, warp.cluster_phase
        if warp.clock.subgroup in barrier.arrived[phase]:
            raise d.fault("the warp arrives again before it has waited")
        barrier.arrived[phase].add(warp.clock.subgroup)
        for each in _known_initialisations(warp):
            if each.is_fenced:
                each.cluster_phase = min(each.cluster_phase, phase)
        if not is_relaxed:
            warp.before_signal()
            warp.lane_order.signal_together()
            barrier.told[phase] = np.maximum(barrier.told[phase], warp.clock.release())

    return run


@rule("barrier.cluster.wait")
def wait_in_cluster(d):
    d.collective()
    d.allow("acquire")

    def run(warp, lanes):
        barrier, phase, everyone = warp.block.cluster_barrier, warp.cluster_phase, warp.clock.known.size
        reason = f"the cluster's barrier at line {d.instruction.line}"
        yield Wait(lambda: len(barrier.arrived[phase] | barrier.exited) == everyone, reason, d.location)
        warp.clock.acquire(barrier.told[phase])
        warp.cluster_phase += 1
        warp.lane_order.synchronise()

    return run


@rule("griddepcontrol.wait")
def wait_for_earlier_grid(d):
    def run(warp, lanes):
        warp.memory, warp.block.has_waited_for_grid = warp.launch.memory, True

    d.collective()
    return run


@rule("griddepcontrol.launch_dependents")
def release_later_grid(d):
    """The manual allows it before the wait, but then three kernels could be running at once."""

    def run(warp, lanes):
        if warp.memory is not warp.launch.memory:
            raise d.fault("the next kernel may start before the earlier one has ended")

    return run


@rule("fence.mbarrier_init.release.cluster")
def initialisation_fence(d):
    def run(warp, lanes):
        for each in _known_initialisations(warp):
            each.is_fenced = True

    return run


@rule("fence.proxy.async")
def proxy_fence(d):
    if d.take("global"):  # which is sequentially consistent here
        return lambda warp, lanes: None
    d.allow(*SHARED_SPACES)
    return lambda warp, lanes: warp.proxy_fence()


@rule("fence", "membar")
def memory_fence(d):
    """Global memory is sequentially consistent here, so it has nothing to do."""
    d.allow("sc", "acq_rel", "acquire", "release", "gl", *SCOPES)
    return lambda warp, lanes: None


@rule("setmaxnreg")
def set_register_count(d):
    """Warps take registers from their program's pool, which holds only those that others have given up."""
    grows, (count,) = d.need("inc", "dec") == "inc", d.operands
    d.collective()
    d.need("u32")

    def run(warp, lanes):
        if warp.register_count is None:
            raise d.fault("the kernel does not say with how many registers it starts")
        block, more = warp.block, count - warp.register_count
        if count not in range(24, 257, 8) or (more < 0 if grows else more > 0):
            raise d.fault(f"it cannot go from {warp.register_count} registers to {count}")
        yield Wait(lambda: block.spare_registers >= more, "setmaxnreg, for registers that nobody frees", d.location)
        block.spare_registers, warp.register_count = block.spare_registers - more, count

    return run


@rule("shfl")
def shuffle(d):
    mode, (target, *sources, mask) = d.need("idx", "bfly", "up", "down"), d.operands
    _whole_warp(d, mask)
    value_to, flag_to = target if isinstance(target, tuple) else (target, "_")
    write, write_flag = d.writer(value_to, d.need("b32")), d.writer(flag_to, "pred")
    values, selectors, limits = d.readers(tuple(sources), "s32")
    own = LANE.view("i4")

    def run(warp, lanes):
        selector, segment = selectors(warp) & 31, limits(warp) >> 8 & 31
        limit = own & segment | limits(warp) & 31 & ~segment
        if mode == "idx":
            source = own & segment | selector & ~segment
        else:
            source = own ^ selector if mode == "bfly" else own - selector if mode == "up" else own + selector
        is_inside = source >= limit if mode == "up" else source <= limit
        write(warp, values(warp)[np.where(is_inside, source, own)], None)
        write_flag(warp, is_inside, None)

    return run


def _across_lanes(d, function, result, source):
    _whole_warp(d, d.operands[-1])
    return d.pure(lambda values, mask: np.full(32, function(values)), result, source, "b32")


@rule("vote")
def vote(d):
    votes = {"any": np.any, "all": np.all, "ballot": lambda flags: (flags << LANE).sum()}
    return _across_lanes(d, votes[d.need(*votes)], d.type(), "pred")


@rule("redux")
def reduce_lanes(d):
    combiners = LOGIC | {"add": np.add, "min": np.minimum, "max": np.maximum}
    combine, type = combiners[d.need(*combiners)], d.need("b32", "s32", "u32")
    return _across_lanes(d, combine.reduce, type, type)


@rule("elect")
def elect(d):
    (number, flag), mask = d.operands
    _whole_warp(d, mask)
    write_number, write_flag, leader = d.writer(number, "u32"), d.writer(flag, "pred"), LANE == 0

    def run(warp, lanes):
        write_number(warp, constant(0, TYPES["u32"]), None)
        write_flag(warp, leader, None)

    return run
