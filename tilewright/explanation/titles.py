"""Names each report, so that the specialisations of one kernel can be told apart."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from ..runtime.launch.compiled import CompiledKernel
from .figures import constants_of
from .report import KernelReport

_MOST_TRAITS = 3  # in one title


def _traits(compiled: CompiledKernel) -> dict[str, str]:
    """All that a kernel is specialised on, by name, the most telling first."""
    traits = dict(constants_of(compiled))
    parameters = compiled.function.parameters
    traits |= {f"type of {each.name}": f"{each.name}: {each.type}" for each in parameters}
    options = dataclasses.asdict(compiled.build.options)
    traits |= {f"option {name}": f"{name}={value}" for name, value in options.items()}
    for each in parameters:
        if each.type.scalar.is_ptr():
            traits[f"divisor of {each.name}"] = f"{each.name} aligned to {each.divisor} B"
            traits[f"overlap of {each.name}"] = f"{each.name} overlaps another" * (each.alias_group is not None)
        elif each.type.scalar.is_int():
            words = f"a multiple of {each.divisor}" if each.divisor > 1 else "odd"
            traits[f"divisor of {each.name}"] = f"{each.name} {words}"
    return traits


def _differences(kernels: Sequence[CompiledKernel]) -> list[str]:
    """For each, the first few traits that tell it from another."""
    traits, chosen = list(map(_traits, kernels)), list[str]()

    def kinds(names: Sequence[str]) -> int:
        return len({tuple(each.get(name) for name in names) for each in traits})

    for name in dict.fromkeys(name for each in traits for name in each):
        if len(chosen) < _MOST_TRAITS and kinds([*chosen, name]) > kinds(chosen):
            chosen.append(name)
    texts = [", ".join(filter(None, map(each.get, chosen))) for each in traits]
    if len(set(texts)) == len(texts):
        return texts
    return [", ".join(filter(None, (f"{n} of {len(texts)}", text))) for n, text in enumerate(texts, 1)]


def titles_of(reports: Sequence[KernelReport]) -> list[str]:
    titles, namesakes = [report.title for report in reports], defaultdict[str, list[int]](list)
    for place, title in enumerate(titles):
        namesakes[title].append(place)
    for places in namesakes.values():
        if len(places) > 1:
            for place, text in zip(places, _differences([reports[place].compiled for place in places])):
                titles[place] += f" ({text})" if text else ""
    return titles
