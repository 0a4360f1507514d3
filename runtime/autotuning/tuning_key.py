"""What an autotuner's choice depends on: the values of its `key`, the dtypes, the device and the target."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..arrays import as_tensor, is_array
from ..errors import warn
from ..launch.arguments import PLAIN_TENSORS, KernelParam, constant_key, is_symbolic
from ..launch.generated import TARGET_KEY, generate
from ..wrappers import TensorDescriptor, TensorWrapper, leaves, tensors_in


def _value_key(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, tuple):
        return tuple(map(_value_key, value))
    if isinstance(value, TensorDescriptor | torch.Tensor):
        return _value_key(tuple(value.shape))
    if isinstance(value, TensorWrapper):
        return _value_key(value.base)
    if is_array(value):
        return _value_key(as_tensor(value))
    return constant_key(value)


def _leaf_attribute(leaf: Any, attribute: str) -> Any:
    if type(leaf) in PLAIN_TENSORS or type(leaf) is int:
        return getattr(leaf, attribute, None)
    return "symbolic" if is_symbolic(leaf) else getattr(as_tensor(leaf) if is_array(leaf) else leaf, attribute, None)


def _attribute_key(value: Any, attribute: str) -> Any:
    if value is None:
        return None
    if type(value) is TensorDescriptor and type(value.base) in PLAIN_TENSORS:
        return getattr(value.base, attribute)
    found = tuple([_leaf_attribute(leaf, attribute) for leaf in leaves(value)])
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


def _is_near_miss(name: str, meant: str) -> bool:
    """Names that differ only in short words, as BLOCK_M and BLOCK_N or NC and BC do, are siblings and not slips."""
    name, meant = (re.sub(r"(.)\1+", r"\1", text.casefold()) for text in (name, meant))
    if name == meant:
        return True
    words, meant_words = name.split("_"), meant.split("_")
    if len(words) == len(meant_words) and all(a == b or max(len(a), len(b)) <= 2 for a, b in zip(words, meant_words)):
        return False
    return sorted(name) == sorted(meant) or difflib.SequenceMatcher(None, name, meant).ratio() >= 0.75


def misspelt_as(name: str, choices: Iterable[str]) -> str | None:
    """The choice that `name` is surely a misspelling of."""
    near = [choice for choice in choices if _is_near_miss(name, choice)]
    return next(iter(difflib.get_close_matches(name, near, n=1, cutoff=0)), None)


def check_key(kernel: str, keys: Sequence[str], parameters: Sequence[str], first: Mapping[str, Any]) -> None:
    """Libraries keep names in a key after the parameter has gone, so only a misspelling is an error."""
    unused = [name for name in parameters if name in first and name not in keys]
    for name in keys:
        if name in parameters:
            continue
        problem = f"the autotuner's key names `{name}`, which {kernel} does not take"
        # Kernels often have both a pointer `h` and a size `H`.
        meant = misspelt_as(str(name), [other for other in unused if len(other) > 2 or not tensors_in(first[other])])
        if meant:
            raise ValueError(f"{problem}; did you mean `{meant}`?")
        warn(f"{problem}, so it has no effect; the parameters are {', '.join(parameters)}")
