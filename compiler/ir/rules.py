"""Tables that give each kind of operation the function that translates it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .core import DEFINITIONS, definition_of

Rule = Callable[..., Any]  # (context, op, *operands) -> what stands for the results
_F = TypeVar("_F", bound=Rule)
_OFFERED: set[Rule] = set()  # table entries that can also be called as methods


class Rules(dict[str, Rule]):
    """The rules of one family of operations, by name."""

    def on(self, *names: str) -> Callable[[_F], _F]:
        def enter(rule: _F) -> _F:
            self.update({definition_of(name).name: rule for name in names})
            return rule

        return enter


def _method_name(prefix: str, name: str) -> str:
    return prefix + name.replace(".", "_")


def offer_as_methods(base: type, prefix: str, rules: Mapping[str, Rule]) -> None:
    """Lets a subclass that gives its rules as methods reach the common ones through `super()`."""
    _OFFERED.update(rules.values())
    for name, rule in rules.items():
        setattr(base, _method_name(prefix, name), rule)


def rules_with_methods(rules: Mapping[str, Rule], subclass: type, prefix: str) -> dict[str, Rule]:
    """A table in which the subclass's own methods `<prefix><name>` replace the entries of those names."""
    table = dict(rules)
    for name in DEFINITIONS:
        method = getattr(subclass, _method_name(prefix, name), None)
        if method and method not in _OFFERED:
            table[name] = method
    return table
