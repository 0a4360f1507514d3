"""Finds a warp's lanes passing data through shared memory with no `bar.warp.sync`, or stronger barrier, between.

The simulator's vector clocks see a warp as one thread. Since Volta it is not, though its lanes seldom drift apart.
Accesses narrower than a word are not followed.
"""

import numpy as np

_WHOLE_WARP = 32  # in place of a lane, for ldmatrix and stmatrix


def _lanes_by_word(offsets, size, lanes):
    words = (offsets.reshape(-1, 1) // 4 + np.arange(size // 4)).ravel().tolist()
    return dict(zip(words, np.broadcast_to(lanes, offsets.size).repeat(size // 4).tolist()))


def _check(d, mine, earlier, verb):
    if any(earlier[word] != mine[word] or mine[word] == _WHOLE_WARP for word in mine.keys() & earlier.keys()):
        raise d.fault(f"race: another lane of the warp {verb} this shared memory, with no bar.warp.sync between")


class LaneOrder:
    def __init__(self, warp):
        self.warp = warp
        self.fenced_progress = None  # in tensor memory, at a fence that no barrier of the whole warp has followed
        self.synchronise()

    def synchronise(self):
        self.signal_together()
        self.stored, self.loaded = {}, {}  # the lane that last did so, by word
        self.held_back = set()  # the places of mbarriers whose phases its lanes' copies hold back

    def signal_together(self):
        if self.fenced_progress is not None:
            self.warp.tensor_core.memory.fences.add(self.warp.clock, self.fenced_progress)
            self.fenced_progress = None

    def load(self, d, offsets, size, lanes=_WHOLE_WARP):
        if self.warp.strict:
            _check(d, mine := _lanes_by_word(offsets, size, lanes), self.stored, "wrote")
            self.loaded |= mine

    def store(self, d, offsets, size, lanes=_WHOLE_WARP):
        if self.warp.strict:
            _check(d, mine := _lanes_by_word(offsets, size, lanes), self.loaded, "read")
            self.stored |= mine

    def arrive(self, d, place, lanes):
        if lanes is None:
            self.signal_together()
        elif self.warp.strict and place in self.held_back:
            raise d.fault("race: the phase may complete before another lane's cp.async.mbarrier.arrive holds it back")

    def signalled_by(self, lanes):
        """A signal from some lanes does not vouch for the others' accesses, so those are dated after it."""
        if lanes is None:
            return
        warp, shared, own = self.warp, self.warp.shared, self.warp.clock.subgroup
        signalling = set(np.flatnonzero(lanes).tolist())
        loaded = [word for word, lane in self.loaded.items() if lane not in signalling]
        stored = [word for word, lane in self.stored.items() if lane not in signalling and shared.writer[word] == own]
        shared.read_at[own, loaded] = warp.clock.known[own]
        if stored:
            was_fenced = shared.written_at[stored].max() <= warp.fenced_times(warp.block)[own]
            shared.note_write(warp.clock, stored)
            if was_fenced:
                warp.proxy_fence()
