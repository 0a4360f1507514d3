"""Switches optimisations off: some at random, or those that it takes to make a failing kernel right."""

import random

from tilewright.compiler import optimisations

_NAMES = list(optimisations.OPTIMISATIONS)


def some_of_them(seed):
    generator = random.Random(seed)
    share = generator.choice((0.1, 0.3, 0.5))
    return [name for name in _NAMES if generator.random() < share] or _NAMES


def _fewest(names, suffice):
    """A subset that still suffices, and no longer does without any one of its names."""
    length = len(names)
    while length > 1:
        length = (length + 1) // 2
        for part in [names[start : start + length] for start in range(0, len(names), length)]:
            if (rest := [name for name in names if name not in part]) and suffice(rest):
                names = rest
    return names


def blame(case, fails):
    """Says which optimisations a failure depends on. `fails` judges a case."""
    if (off := case.options.get("disable")) and not fails(case.without(())):
        return "only without " + ", ".join(_fewest(list(off), lambda names: fails(case.without(names))))
    if fails(case.without(_NAMES)):
        return "also with every optimisation off"
    return "right without " + ", ".join(_fewest(_NAMES, lambda names: not fails(case.without(names))))
