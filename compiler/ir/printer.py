"""IR as text, for people and for tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .core import Block, Function, Value
from .errors import Location

_LONGEST_ATTRIBUTE = 160


def numbered_lines(function: Function) -> Iterator[tuple[str, Location | None]]:
    """Each line of a function's text, with the source that it came from."""
    names = {value: f"%{parameter.name}" for value, parameter in zip(function.body.args, function.parameters)}

    def declare(values: Iterable[Value]) -> str:
        return ", ".join(
            f"{names.setdefault(v, f'%{len(names)}')}: {v.type}" + (f" in {v.layout}" if v.layout else "")
            for v in values
        )

    def use(values: Iterable[Value]) -> list[str]:
        return [names.get(value, "%undefined") for value in values]

    def attribute(name: str, value: object) -> str:
        text = repr(value)
        return f"{name}={text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + '...'}"

    def lines(block: Block, indent: str) -> Iterator[tuple[str, Location | None]]:
        for op in block.ops:
            attrs = [attribute(name, value) for name, value in op.attrs.items() if name not in ("type", "types")]
            results = f"{declare(op.results)} = " if op.results else ""
            yield f"{indent}{results}{op.name} {', '.join(use(op.operands) + attrs)}".rstrip(), op.location
            for region in op.regions:
                yield f"{indent}  region({declare(region.args)}):", op.location
                yield from lines(region, indent + "    ")
                yield f"{indent}    yield {', '.join(use(region.yields))}".rstrip(), op.location

    yield f"kernel {function.name}({declare(function.body.args)}):", function.location
    yield from lines(function.body, "  ")


def to_text(function: Function) -> str:
    return "".join(f"{line}\n" for line, _ in numbered_lines(function))
