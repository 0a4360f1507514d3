"""Seeded decisions that can be simplified one by one, which is how a failing kernel shrinks."""

import hashlib
from contextlib import contextmanager


class Choices:
    """Each decision has a place in a tree of scopes and depends on nothing else, so that changing one leaves most of
    the others as they were. A decision whose place is in `plain` takes its first, simplest option."""

    def __init__(self, seed, plain=frozenset()):
        self.seed, self.plain = seed, plain
        self.path = [0]
        self.fancy = []  # the places of the decisions that could be simpler

    def _place(self):
        self.path[-1] += 1
        return tuple(self.path)

    def _hash(self, *key):
        return int.from_bytes(hashlib.blake2b(repr((self.seed, key)).encode(), digest_size=8).digest(), "little")

    @contextmanager
    def scope(self, place=None):
        """A new scope: the next in this one, or one that belongs to an earlier place."""
        inner = [*place, -1] if place else self._place()
        outer, self.path = self.path, [*inner, 0]
        yield
        self.path = outer

    def pick(self, *options):
        """One of the options; repeat an option to make it likelier."""
        place = self._place()
        chosen = options[0 if place in self.plain else self._hash(place) % len(options)]
        if chosen != options[0]:
            self.fancy.append(place)
        return chosen

    def chance(self, percent):
        return self.pick(*[False] * (100 - percent), *[True] * percent)

    def between(self, low, high):
        return self.pick(*range(low, high + 1))

    def among(self, variables):
        """One of the variables, and the same one for as long as it is offered. Later ones are likelier."""
        place = self._place()
        return max(variables[-4:] if self._hash(place) % 2 else variables, key=lambda v: self._hash(place, v.place))

    def order(self, count):
        """A permutation; the simplest is the identity."""
        left = list(range(count))
        with self.scope():
            return [left.pop(self.between(0, len(left) - 1)) for _ in range(count)]
