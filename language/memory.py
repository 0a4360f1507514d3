"""Loads, stores and atomics through tiles of pointers."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from .block_pointers import block_pointer
from .operators import logical_and, where
from .semantics.promotion import broadcast_together, cast, convert, stretch, to_tensor
from .semantics.tracing import tracer
from .semantics.values import attach, known, method, one_of, show, tensor, unwrap

_LOAD_CACHE = {None: "", "": "", ".ca": "ca", ".cg": "cg", ".cs": "cs", ".cv": "cv"}
_STORE_CACHE = {None: "", "": "", ".wb": "wb", ".cg": "cg", ".cs": "cs", ".wt": "wt"}
_EVICTION = {None: "", "": "", "evict_first": "first", "evict_last": "last"}
_ORDER = {name: name or "acq_rel" for name in (None, "relaxed", "acquire", "release", "acq_rel")}
_SCOPE = {None: "device", "cta": "program", "gpu": "device", "sys": "system"}


def _address(pointer: Any, mask: Any) -> list[tensor]:
    """A pointer and its mask in one shape. Bools are addressed as bytes."""
    if not isinstance(pointer, tensor) or not pointer.dtype.is_ptr():
        raise TypeError(f"expected a pointer, not {show(pointer)}: pass a torch tensor for this argument")
    if pointer.dtype.element_ty is t.int1:
        pointer = cast(pointer, t.PointerType(t.int8, const=pointer.dtype.is_const()))
    mask = to_tensor(True if unwrap(mask) is None else mask)
    if not mask.dtype.is_int():
        raise TypeError(f"a mask must be boolean, not {mask.dtype}")
    return broadcast_together(pointer, cast(mask, t.int1))


def _element(value: Any, pointer: tensor) -> tensor:
    return stretch(convert(value, pointer.dtype.element_ty), pointer.shape)


def _hints(cache: Any, choices: dict[Any, str], eviction: Any, volatile: Any = False) -> dict[str, Any]:
    hints = {
        "cache": one_of(cache, choices, "cache_modifier"),
        "eviction": one_of(eviction, _EVICTION, "eviction_policy"),
        "volatile": bool(known(volatile, "volatile")),
    }
    return {name: value for name, value in hints.items() if value}


def padding_value(option: Any, dtype: t.Type) -> float:
    """What a block pointer or a descriptor reads beyond the edge of its tensor."""
    is_nan = one_of(option, {None: False, "": False, "zero": False, "nan": True}, "padding_option")
    if is_nan and not dtype.is_floating():
        raise ValueError(f"{dtype} has no NaN to pad with")
    return float("nan") if is_nan else 0


def _expand(pointer: block_pointer, boundary_check: Any, *refused: Any) -> tuple[tensor, tensor | None]:
    if any(unwrap(argument) is not None for argument in refused):
        raise ValueError("a block pointer takes boundary_check and padding_option, not mask and other")
    return pointer.expand(() if unwrap(boundary_check) is None else boundary_check)


def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> tensor:
    """Read memory. Where the mask is false nothing is read, and the result is `other`, or 0."""
    if isinstance(pointer, block_pointer):
        pointer, mask = _expand(pointer, boundary_check, mask, other)
        other = padding_value(padding_option, pointer.dtype.element_ty)
    elif unwrap(mask) is None and unwrap(other) is not None:
        raise ValueError("`other` has no meaning without a `mask`")
    elif boundary_check or padding_option:
        raise ValueError("boundary_check and padding_option are for block pointers; use mask and other")
    address, mask = _address(pointer, mask)
    fill = _element(0 if unwrap(other) is None else other, address)
    hints = _hints(cache_modifier, _LOAD_CACHE, eviction_policy, volatile)
    value = tensor(tracer().op("load", address.handle, mask.handle, fill.handle, **hints))
    return cast(value, pointer.dtype.element_ty)


@method
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """Write `value`, cast to the pointer's element type, where the mask is true."""
    if isinstance(pointer, block_pointer):
        pointer, mask = _expand(pointer, boundary_check, mask)
    elif boundary_check:
        raise ValueError("boundary_check is for block pointers; use a mask")
    address, mask = _address(pointer, mask)
    hints = _hints(cache_modifier, _STORE_CACHE, eviction_policy)
    tracer().emit("store", address.handle, mask.handle, _element(value, address).handle, **hints)


attach("store", store, block_pointer)


def _atomic(
    name: str, pointer: tensor, mask: tensor, values: list[tensor], sem: Any, scope: Any, **kind: str
) -> tensor:
    order, scope = one_of(sem, _ORDER, "sem"), one_of(scope, _SCOPE, "scope")
    handles = [value.handle for value in (pointer, mask, *values)]
    return tensor(tracer().op(name, *handles, order=order, scope=scope, **kind))


def _on_bits(pointer: tensor, values: list[tensor], signed: bool = True) -> tuple[tensor, list[tensor]]:
    bits = t.integer(values[0].dtype.bits, signed)
    address = cast(pointer, t.PointerType(bits, const=pointer.dtype.is_const()))
    return address, [cast(value, bits, bitcast=True) for value in values]


def atomic_access(kind: str, pointer: Any, value: Any, mask: Any, sem: Any, scope: Any) -> tensor:
    """An atomic "load" or "store", of any type's bits."""
    address, mask = _address(pointer, mask)
    value = _element(value, address)
    if value.dtype.is_ptr():
        raise TypeError(f"atomic_{kind} is not defined on {value.dtype}")
    address, bits = _on_bits(address, [value])
    old = cast(_atomic("atomic", address, mask, bits, sem, scope, kind=kind), value.dtype, bitcast=True)
    return cast(old, pointer.dtype.element_ty)


def _read_modify_write(kind: str, pointer: Any, val: Any, mask: Any, sem: Any, scope: Any) -> tensor:
    pointer, mask = _address(pointer, mask)
    value = _element(val, pointer)
    dtype = value.dtype
    if dtype.bits < (16 if dtype.is_floating() and kind == "add" else 32) or dtype.is_ptr():
        raise TypeError(f"atomic_{kind} is not defined on {dtype}")
    if dtype.is_int() or kind == "add":
        return _atomic("atomic", pointer, mask, [value], sem, scope, kind=kind)
    if kind not in ("xchg", "min", "max"):
        raise TypeError(f"atomic_{kind} needs integers, not {dtype}")

    def on_bits(kind: str, signed: bool, mask: tensor) -> tensor:
        address, bits = _on_bits(pointer, [value], signed)
        return cast(_atomic("atomic", address, mask, bits, sem, scope, kind=kind), dtype, bitcast=True)

    if kind == "xchg":
        return on_bits(kind, True, mask)
    # Positive floats order like their bits as signed integers, and negative ones in reverse as unsigned.
    negative = cast(value, t.integer(dtype.bits), bitcast=True) < 0
    old_if_positive = on_bits(kind, True, logical_and(mask, ~negative))
    old_if_negative = on_bits("min" if kind == "max" else "max", False, logical_and(mask, negative))
    return where(negative, old_if_negative, old_if_positive)


@method
def atomic_add(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Add `val` to memory, atomically, and return what memory held."""
    return _read_modify_write("add", pointer, val, mask, sem, scope)


@method
def atomic_min(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Keep the lesser of memory and `val`, atomically, and return what memory held."""
    return _read_modify_write("min", pointer, val, mask, sem, scope)


@method
def atomic_max(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Keep the greater of memory and `val`, atomically, and return what memory held."""
    return _read_modify_write("max", pointer, val, mask, sem, scope)


@method
def atomic_xchg(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Write `val`, atomically, and return what memory held."""
    return _read_modify_write("xchg", pointer, val, mask, sem, scope)


@method
def atomic_and(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Combine memory with `val` by bitwise and, atomically, and return what memory held."""
    return _read_modify_write("and", pointer, val, mask, sem, scope)


@method
def atomic_or(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Combine memory with `val` by bitwise or, atomically, and return what memory held."""
    return _read_modify_write("or", pointer, val, mask, sem, scope)


@method
def atomic_xor(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Combine memory with `val` by bitwise exclusive or, atomically, and return what memory held."""
    return _read_modify_write("xor", pointer, val, mask, sem, scope)


@method
def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None) -> tensor:
    """Write `val` where memory holds the bits of `cmp`, and return what it held."""
    return compare_and_swap(pointer, None, cmp, val, sem, scope)


def compare_and_swap(pointer: Any, mask: Any, cmp: Any, val: Any, sem: Any, scope: Any) -> tensor:
    pointer, mask = _address(pointer, mask)
    dtype = pointer.dtype.element_ty
    if dtype.bits < 16:
        raise TypeError(f"atomic_cas is not defined on {dtype}")
    address, values = _on_bits(pointer, [_element(cmp, pointer), _element(val, pointer)])
    return cast(_atomic("atomic_cas", address, mask, values, sem, scope), dtype, bitcast=True)
