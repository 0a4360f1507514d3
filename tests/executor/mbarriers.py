"""mbarriers, and the copies by TMA that signal them."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.backends.nvidia.simulation.warps import Mbarrier

from .accesses import PARAMETER_WINDOW, SHARED_SPACES, own_offsets, running_block, split_address
from .decoding import LANE, chosen, constant, rule

_ORDERING = ("release", "acquire", "relaxed", "cta", "cluster")
_TRUE = constant(1, np.dtype(bool))


@dataclass
class Initialisation:
    """Who initialised an mbarrier, and when. Another warp must know of that, or be past the cluster's barrier."""

    warp: int
    time: int
    is_fenced: bool = False  # by fence.mbarrier_init
    cluster_phase: float = float("inf")  # of the cluster's barrier that publishes it


def mbarrier_at(d, warp, rank, offset):
    block = running_block(d, warp, rank)
    barrier, first = block.mbarrier(d, offset), block.initialisations[offset]
    if warp.clock.known[first.warp] < first.time and warp.cluster_phase <= first.cluster_phase:
        raise d.fault("race: another warp initialises this mbarrier, with no barrier between")
    return barrier


def place_finder(d, address, space):
    """A function from a warp and its active lanes to the rank and the offset that each of those names."""
    read = d.reader(address, "u32")

    def places(warp, lanes):
        addresses = chosen(read(warp), lanes)
        if space != "shared::cluster":
            own_offsets(d, warp, addresses)
        return list(zip(*(part.tolist() for part in split_address(addresses))))

    return places


def _places(d, address):
    d.allow(*_ORDERING, "b64")
    return place_finder(d, address, d.need(*SHARED_SPACES))


def ranks_in(mask):
    return [rank for rank in range(16) if mask >> rank & 1]


@rule("mbarrier.init")
def initialise(d):
    places, counts = _places(d, d.operands[0]), d.reader(d.operands[1], "u32")

    def run(warp, lanes):
        own = warp.clock.subgroup
        for (_, offset), count in zip(places(warp, lanes), chosen(counts(warp), lanes).tolist()):
            if not 0 < count < 1 << 20:
                raise d.fault(f"an mbarrier cannot count {count} arrivals")
            warp.shared.check_write(d, warp.clock, warp.shared.words(d, np.array([offset]), 8))
            warp.block.mbarriers[offset] = Mbarrier(count, count)
            warp.block.initialisations[offset] = Initialisation(own, warp.clock.known[own])

    return run


@rule("mbarrier.inval")
def invalidate(d):
    places = _places(d, d.operands[0])

    def run(warp, lanes):
        for rank, offset in set(places(warp, lanes)):
            mbarrier_at(d, warp, rank, offset)
            del warp.block.mbarriers[offset]

    return run


@rule("mbarrier.expect_tx")
def expect_bytes(d):
    places, sizes = _places(d, d.operands[0]), d.reader(d.operands[1], "u32")

    def run(warp, lanes):
        for place, size in zip(places(warp, lanes), chosen(sizes(warp), lanes).tolist()):
            mbarrier_at(d, warp, *place).bytes_due += size

    return run


@rule("mbarrier.arrive")
def arrive(d):
    state, address, amount = (*d.operands, 1)[:3]
    expects, places, amounts = d.take("expect_tx"), _places(d, address), d.reader(amount, "u32")
    if state != "_":
        d.refuse("there is no model of the state that it returns")

    def run(warp, lanes):
        warp.before_signal()
        for place, amount in zip(places(warp, lanes), chosen(amounts(warp), lanes).tolist()):
            barrier = mbarrier_at(d, warp, *place)
            warp.lane_order.arrive(d, place, lanes)
            barrier.bytes_due += amount if expects else 0
            warp.arrive(d, barrier, 1 if expects else amount)
        warp.lane_order.signalled_by(lanes)

    return run


@rule("cp.async.mbarrier.arrive")
def arrive_after_copies(d):
    """Without .noinc it first adds the arrival that it will make, so it only holds the phase back."""
    arrives, places = d.take("noinc"), _places(d, d.operands[0])

    def run(warp, lanes):
        for place in places(warp, lanes):
            warp.cp_async_arrive(barrier := mbarrier_at(d, warp, *place))
            if arrives:
                warp.arrive(d, barrier, 1)
            else:
                warp.lane_order.held_back.add(place)

    return run


@rule("mbarrier.try_wait.parity")
def wait(d):
    """It may suspend the thread for as long as it likes, and here that is until the phase completes."""
    write, places = d.writer(d.operands[0], "pred"), _places(d, d.operands[1])
    parity = d.uniform(d.operands[2], "u32")

    def run(warp, lanes):
        for place in set(places(warp, lanes)):
            yield from warp.wait(d, mbarrier_at(d, warp, *place), parity(warp, lanes) & 1)
        write(warp, _TRUE, lanes)

    return run


def _box_finder(d, address):
    """A function from a warp and a lane to the tensor map and the corner of the box."""
    d.need(f"{len(address.coordinates)}d")
    d.allow("tile", "global")
    pointers, corners = d.reader(address, "u64"), d.vector(address.coordinates, "s32")

    def box(warp, lane):
        if (map := warp.launch.maps.get(int(pointers(warp)[lane]) - PARAMETER_WINDOW)) is None:
            raise d.fault("its tensor map is not the generic address of one among the kernel's parameters")
        return map, corners(warp)[:, lane].tolist()

    return box


def _bulk_store(d):
    box, places = _box_finder(d, d.operands[0]), place_finder(d, d.operands[1], d.need("shared::cta"))

    def run(warp, lanes):
        for lane, (_, offset) in zip(chosen(LANE, lanes), places(warp, lanes)):
            if warp.bulk_lane not in (None, lane):
                d.refuse("there is no model of stores by TMA from several lanes of a warp")
            warp.bulk_lane = lane
            map, corner = box(warp, lane)
            warp.bulk_store(d, map, corner, offset)
            # The lane reads the box from now until it has waited.
            read = partial(warp.lane_order.load, d, np.array([offset]), math.prod(map.box) * map.itemsize, lane)
            read()
            warp.reading.open.finishers.append(read)

    return run


@rule("cp.async.bulk.tensor")
def bulk_copy(d):
    if d.take("bulk_group"):
        return _bulk_store(d)
    d.need("mbarrier::complete_tx::bytes")
    space, in_pairs = d.need("shared::cta", "shared::cluster"), d.take("cta_group::1", "cta_group::2") == "cta_group::2"
    box, targets = _box_finder(d, d.operands[1]), place_finder(d, d.operands[0], space)
    signals = place_finder(d, d.operands[2], "shared::cluster" if in_pairs else space)
    multicast = d.take("multicast::cluster") and d.uniform(d.operands[3], "u16")

    def run(warp, lanes):
        copies = zip(chosen(LANE, lanes), targets(warp, lanes), signals(warp, lanes))
        for lane, (rank, offset), (signalled, full) in copies:
            if signalled >> in_pairs != rank >> in_pairs:
                raise d.fault("the mbarrier is not in the program, or the pair, that receives the box")
            receivers = []
            for each in ranks_in(multicast(warp, lanes)) if multicast else [rank]:
                barrier = mbarrier_at(d, warp, each & ~1 | signalled & 1 if in_pairs else each, full)
                receivers.append((warp.block.cluster[each], barrier))
            warp.bulk_load(d, *box(warp, lane), offset, receivers)

    return run


def _has_the_copying_lane(warp, lanes):
    """Groups are each thread's own."""
    return lanes is None or warp.bulk_lane is None or lanes[warp.bulk_lane]


@rule("cp.async.bulk.commit_group")
def commit_bulk(d):
    return lambda warp, lanes: warp.bulk_commit() if _has_the_copying_lane(warp, lanes) else None


@rule("cp.async.bulk.wait_group")
def wait_for_bulk(d):
    complete = not d.take("read")
    return lambda warp, lanes: warp.bulk_wait(d.operands[0], complete) if _has_the_copying_lane(warp, lanes) else None
