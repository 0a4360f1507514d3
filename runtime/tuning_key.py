"""What an autotuner's choice depends on: the values of its `key`, the dtypes, the device and the target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .arguments import PLAIN_TENSORS, KernelParam, constant_key, is_symbolic
from .generated import TARGET_KEY, generate
from .wrappers import TensorDescriptor, leaves, tensors_in


def _value_key(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, tuple):
        return tuple(map(_value_key, value))
    if isinstance(value, TensorDescriptor) or tensors_in(value):
        return _value_key(tuple(value.shape))
    return constant_key(value)


def _attribute_key(value: Any, attribute: str) -> Any:
    if value is None:
        return None
    if type(value) is TensorDescriptor and type(value.base) in PLAIN_TENSORS:
        return getattr(value.base, attribute)
    found = tuple("symbolic" if is_symbolic(leaf) else getattr(leaf, attribute, None) for leaf in leaves(value))
    return found[0] if len(found) == 1 else found


def make_tuning_key(
    name: str, params: Sequence[KernelParam], keys: Sequence[str], first: Mapping[str, Any]
) -> Callable[..., tuple[Any, ...]]:
    """A function from a launch's arguments to their key. The `first` launch shows which of them have a dtype."""
    names: dict[str, Any] = {"value_key": _value_key, "attribute_key": _attribute_key}
    names |= {f"default{p.num}": p.default if p.has_default else None for p in params}
    key = [f"{x} if $type({x}) is $int else $value_key({x})" for x in keys if any(p.name == x for p in params)]
    typed = [p.name for p in params if not p.is_constexpr and not isinstance(first.get(p.name, 0), int | float)]
    key += [f"{x}.dtype if $type({x}) in $TENSORS else $attribute_key({x}, 'dtype')" for x in typed]
    placed = [x for x in typed if tensors_in(first[x])]
    key += [f"{x}.device if $type({x}) in $TENSORS else $attribute_key({x}, 'device')" for x in placed[:1]]
    key.append("$value_key($other.get('disable')) if $other else None")
    declared = "".join(f"{p.name}=$default{p.num}, " for p in params)
    lines = [f"def $function({declared}*$surplus, **$other):", f" return ({', '.join([*key, TARGET_KEY])},)"]
    return generate(name, lines, names)
