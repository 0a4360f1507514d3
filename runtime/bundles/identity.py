"""What a bundle's entry is found by: the kernel's source, and words for each argument and option.

All of this is part of the stored format. It must come out the same in every release and version of Python, so it is
spelt out here and owes nothing to the `repr` of a class. tests/runtime/bundles has a stored bundle that holds us to it.
"""

from __future__ import annotations

import builtins
import dataclasses
import dis
import inspect
import math
import os
import struct
import types
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ...compiler.frontend import Dependency, Known
from ...compiler.frontend.dependencies import codes_in, is_ours, names_in
from ...compiler.ir import Options, Parameter, Target
from ...compiler.ir.types import PointerType, Type
from ...language.semantics.source import SourceFunction, constexpr_function
from ...language.semantics.values import Composite, constexpr
from ..caching.fingerprints import digest
from ..caching.source_fingerprint import CHATTER, SourceFingerprint, captured

Words = tuple[tuple[str, str], ...]  # names, each with a description

# With one of these, plain Python can depend on more than its source and the globals that it names.
_IMPURE_NAMES = frozenset("open input eval exec globals vars getattr hasattr id hash __import__ __globals__".split())
_IMPURE_OPCODES = frozenset(dis.opmap[name] for name in ("IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR"))
_OUR_SETTINGS = frozenset({"knobs", "runtime", "ops"})  # parts of the package whose meaning a name does not fix
_CONSTEXPR_WRAPPER, _WRAPPER_ATTRIBUTES = constexpr_function(len).__code__, vars(constexpr_function(len)).keys()


@dataclasses.dataclass(frozen=True)
class Identity:
    kernel: str
    target: str
    source: str  # a hash of the kernel, its callees and the globals that they name
    arguments: Words
    options: Words  # only those that differ from the default, so that a new option changes no identity
    overlaps: tuple[tuple[str, ...], ...] = ()  # the groups of pointers that share memory
    traced: str | None = None  # a hash of the traced IR, where `source` does not fix it


@cache
def _is_language(module: str) -> bool:
    """Whether a name in this module of ours means the same in every release, as those in `tw.ops` need not."""
    _, *inner = module.split(".")
    return is_ours(module) and (not inner or inner[0] not in _OUR_SETTINGS or inner == ["runtime", "sizes"])


def _is_default(cls: type, field: str, value: Any) -> bool:
    default = getattr(cls, field, dataclasses.MISSING)
    return type(default) is type(value) and default == value


@lru_cache(maxsize=4096)
def _source_of(fn: types.FunctionType) -> str:
    return inspect.getsource(fn.__code__)


@lru_cache(maxsize=4096)
def _is_pure(outer: types.CodeType) -> bool:
    opcodes = {opcode for code in codes_in(outer) for opcode in code.co_code[::2]}
    return _IMPURE_NAMES.isdisjoint(names_in(outer)) and _IMPURE_OPCODES.isdisjoint(opcodes)


class PortableFingerprint(SourceFingerprint):
    """Follows pure `constexpr_function`s by their source, since a later release may trace a kernel differently. What it
    cannot pin down leaves no mark, so neither bytecode nor a library's version does."""

    def __init__(self, kernel: SourceFunction) -> None:
        self._has_opaque_value = self._has_unwatched_code = False
        self._plain_modules: list[str] = []  # of the plain functions that are being described
        self._modules: list[types.ModuleType] = []  # those that are known by their members
        self._attributes: set[str] = set()  # of the `@jit` functions, to which a user may have added some
        super().__init__([kernel])

    def explains(self, traced: Iterable[Dependency]) -> bool:
        self._names.discard(CHATTER)
        # A trace does not report all that plain Python reads, nor what is read from a module of ours.
        if self._has_unwatched_code:
            named = {(id(vars(each)), name) for each in self._modules for name in self._names & vars(each).keys()}
            # It can also read a module without naming the member, as in `"{0.size}".format(settings)`.
            has_users_module = any(each is not math and not is_ours(each.__name__) for each in self._modules)
            reads_more = self._has_opaque_value or has_users_module or self._names & self._attributes
            if reads_more or not self.pinned.keys() >= named:
                return False
        return super().explains(traced)

    def _describe(self, value: Any, names: Sequence[str]) -> tuple[Any, bool]:
        text, is_pinned = self._describe_portably(value, names)
        self._has_opaque_value |= not is_pinned
        return text, is_pinned

    def _describe_portably(self, value: Any, names: Sequence[str]) -> tuple[Any, bool]:
        if isinstance(value, Type):
            return ("type", value.name), True
        if isinstance(value, Composite) and not _is_language(type(value).__module__):
            return None, False  # a user's aggregate, which has methods
        if isinstance(value, types.FunctionType) and not _is_language(home := value.__module__ or ""):
            if value.__code__ is _CONSTEXPR_WRAPPER and vars(value).keys() <= _WRAPPER_ATTRIBUTES:
                return self._plain_function(vars(value)["fn"])
            return self._plain_function(value) if is_ours(home) or home in self._plain_modules[-1:] else (None, False)
        if isinstance(value, SourceFunction):
            self._attributes.update(vars(value))
        text, is_pinned = super()._describe(value, names)
        if isinstance(value, type) and is_ours(value.__module__):
            return text, is_pinned and _is_language(value.__module__)
        return text, is_pinned

    def _plain_function(self, fn: Any) -> tuple[Any, bool]:
        if not isinstance(fn, types.FunctionType) or vars(fn) or fn.__code__.co_name == "<lambda>":
            return None, False
        try:
            source = _source_of(fn)
        except OSError:
            return None, False
        self._has_unwatched_code = True
        self._plain_modules.append(fn.__module__)
        text, is_pinned = self._function(fn, source)
        self._plain_modules.pop()
        return text, is_pinned and _is_pure(fn.__code__)

    def _is_known_by_name(self, module: types.ModuleType, names: Sequence[str]) -> bool:
        if _is_language(module.__name__) and ("." in module.__name__ or _OUR_SETTINGS.isdisjoint(names)):
            return True
        self._has_unwatched_code |= is_ours(module.__name__)
        self._modules.append(module)
        return False

    def _named_by(self, fn: types.FunctionType) -> tuple[Sequence[str], Iterable[Dependency]]:
        return sorted(names_in(fn.__code__)), sorted(captured(fn), key=lambda dependency: dependency.name)

    def _followed(self, dependencies: Iterable[Dependency], names: Sequence[str]) -> list[Any]:
        followed = reversed(super()._followed(dependencies, names))
        found = {name: text if is_pinned else None for name, text, is_pinned in followed}
        # An opaque value leaves its name only where it hides a builtin, which a trace does not report reading.
        return sorted((name, text) for name, text in found.items() if text is not None or hasattr(builtins, name))

    def words(self, name: str, value: Any) -> list[tuple[str, str]]:
        """For an argument as the front end is told of it. The parts of `x` follow it, as `x.0`, `x.1`..."""
        if isinstance(value, constexpr):
            return self.words(name, value.value)
        if isinstance(value, Composite) and _is_language(type(value).__module__):
            # Fields at their default are left out, so that a new one changes no identity.
            parts = {key: part for key, part in vars(value).items() if not _is_default(type(value), key, part)}
            head = f"a {type(value).__name__}"
        elif isinstance(value, tuple | list):
            self._is_pinned &= type(value) in (tuple, list)
            parts = {str(n): part for n, part in enumerate(value)}
            head = f"a {type(value).__name__} of {', '.join(getattr(value, '_fields', ())) or len(value)}"
        else:
            return [(name, self._words_for_one(value))]
        return [(name, head), *(found for key, part in parts.items() for found in self.words(f"{name}.{key}", part))]

    def _words_for_one(self, value: Any) -> str:
        if isinstance(value, Parameter):
            return parameter_words(value)
        if isinstance(value, Known):
            return f"{value.type.name}, equal to {value.value}"
        if isinstance(value, Type):
            return f"the type {value.name}"
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is float and math.isnan(value):
            return f"nan (0x{struct.pack('>d', value).hex()})"
        if value is None or type(value) in (bool, int, float, str):
            return ascii(value)
        text, is_pinned = self._describe(value, ())
        self._is_pinned &= is_pinned
        name = getattr(value, "__name__", type(value).__name__)
        return f"{name} (hash {digest(text)[:32]})" if is_pinned else f"{name}"


def parameter_words(parameter: Parameter) -> str:
    """All that a binary may assume of an argument."""
    if isinstance(parameter.type, PointerType):
        group = "" if parameter.alias_group is None else f", in alias group {parameter.alias_group}"
        return f"a pointer to {parameter.type.element_ty.name}, aligned to {parameter.divisor} bytes{group}"
    facts = [parameter.type.name]
    if parameter.divisor > 1:
        facts.append(f"a multiple of {parameter.divisor}")
    if parameter.non_negative:
        facts.append("not negative" if parameter.largest is None else f"from 0 to {parameter.largest}")
    return ", ".join(facts)


def _option_words(options: Options) -> Words:
    words = {}
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value != field.default and field.name != "compact_arguments":
            words[field.name] = ", ".join(sorted(value)) if isinstance(value, tuple) else str(value)
    if precision := os.environ.get("TRITON_F32_DEFAULT"):
        words["TRITON_F32_DEFAULT"] = precision
    return tuple(sorted(words.items()))


def identify(
    kernel: SourceFunction, described: Mapping[str, Any], target: Target, options: Options
) -> tuple[Identity, PortableFingerprint]:
    fingerprint, arguments = PortableFingerprint(kernel), []
    for name, value in described.items():
        (_, first), *parts = fingerprint.words(name, value)
        if target.tell_compact_apart and name not in options.compact_arguments:
            first += ", in a storage of 1 GiB or more"
        arguments += [(name, first), *parts]
    identity = Identity(kernel.__name__, target.name, fingerprint.text, tuple(arguments), _option_words(options))
    return identity, fingerprint
