"""Reads a launch's arguments: the numbers that the kernel receives, and the kinds that its code is specialised on.

A kind is a plain tuple, because one is built and hashed on every launch. Its first item says which of these it is:

    ("pointer", element type, divisor, device)      ("integer", type, divisor, non-negative, small)
    ("one", type)    ("scalar", type)               ("constant", key)
    ("tuple", class, kinds)                         ("descriptor", kind of its run-time fields, block shape, *settings)
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import operator
import re
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake

from ...compiler.frontend import Known, is_constexpr
from ...compiler.ir import Parameter
from ...compiler.ir import types as t
from ...language.descriptors import tensor_descriptor
from ...language.semantics.values import constexpr, known_shape, like
from ..arrays import is_array
from ..wrappers import MockTensor, TensorDescriptor, TensorWrapper, leaves

Kind = tuple[Any, ...]
Names = Sequence[int | str]  # parameters, by position or by name

# Up to here, a size can be rounded up, or added to another, with no overflow.
LARGEST_SMALL = 2**30 - 1
DIVISORS = tuple((n | 16) & -(n | 16) for n in range(16))  # of a number, by its last four bits
FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least magnitude that rounds to infinity
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

_COMMON_NAMES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()
_ELEMENTS = {getattr(torch, name): getattr(t, name) for name in _COMMON_NAMES} | {
    torch.bool: t.int1,
    torch.float8_e4m3fn: t.float8e4nv,
    torch.float8_e5m2: t.float8e5,
    torch.float8_e4m3fnuz: t.float8e4b8,
    torch.float8_e5m2fnuz: t.float8e5b16,
}
# The ways to spell a number's type in an annotation: "fp32", "float32", "i64", and Python's own.
_ANNOTATIONS = t.DType.by_name | {name: getattr(t, name) for name in _COMMON_NAMES}
_ANNOTATIONS |= {f"{letter}{bits}": t.integer(bits, letter == "i") for letter in "iu" for bits in (1, 8, 16, 32, 64)}
_ANNOTATIONS |= {"int1": t.int1, "bool": t.int1, "float": t.float32}
_CONST = re.compile(r"const|\*k\w+|pointer_type\(.*const ?= ?True\)")  # in an annotation that is still text
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


@dataclasses.dataclass(frozen=True)
class KernelParam:
    """One parameter of a kernel's signature, and how its arguments are to be read."""

    name: str
    num: int = 0
    default: Any = inspect.Parameter.empty
    is_constexpr: bool = False
    annotation_type: t.DType | None = None
    do_not_specialize: bool = False
    do_not_specialize_on_alignment: bool = False
    is_keyword_only: bool = False
    is_const: bool = False  # whether its pointers are only for reading
    parts: tuple[KernelParam, ...] = ()  # how each item of a tuple is read, if a signature has given them types

    @staticmethod
    def of(num: int, parameter: inspect.Parameter, unspecialised: Names, unaligned: Names) -> KernelParam:
        name, annotation = parameter.name, parameter.annotation
        spelling = re.sub(r"^(\w+\.)+", "", str(getattr(annotation, "__name__", annotation)))
        return KernelParam(
            name,
            num,
            parameter.default,
            is_constexpr(annotation),
            annotation_type=_ANNOTATIONS.get(spelling),
            do_not_specialize=not {num, name}.isdisjoint(unspecialised),
            do_not_specialize_on_alignment=not {num, name}.isdisjoint([*unspecialised, *unaligned]),
            is_keyword_only=parameter.kind is parameter.KEYWORD_ONLY,
            is_const=annotation.is_const() if isinstance(annotation, t.Type) else bool(_CONST.fullmatch(spelling)),
        )

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty


def is_symbolic(value: Any) -> bool:
    """Whether this is a stand-in with which PyTorch is tracing a graph."""
    if isinstance(value, torch.Tensor):
        return type(value) not in PLAIN_TENSORS and is_fake(value)
    return isinstance(value, _SYMBOLS)


def is_being_traced(arguments: Mapping[str, Any]) -> bool:
    return any(is_symbolic(leaf) for value in arguments.values() for leaf in leaves(value))


def constant_key(value: Any) -> Any:
    """Equal for two constants only if they compile alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(value)
    if kind is int or kind is bool or kind is str or value is None:
        return kind, value
    if isinstance(value, float | np.floating):
        return kind, struct.pack("d", value)
    if isinstance(value, constexpr):
        return constant_key(value.value)
    if isinstance(value, tuple | list):
        return kind, *map(constant_key, value)
    if isinstance(value, dict):
        return kind, *map(constant_key, value.items())
    if isinstance(value, set):
        return kind, frozenset(map(constant_key, value))
    if isinstance(value, _SYMBOLS):
        return (kind,)
    if isinstance(value, torch.Tensor | np.ndarray):
        raise TypeError(f"a tl.constexpr cannot be a {kind.__name__}: pass a Python number, or drop the annotation")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, *(constant_key(getattr(value, field.name)) for field in dataclasses.fields(value))
    return (kind, value) if isinstance(value, Hashable) else (kind, constant_key(vars(value)))


def read(value: Any, param: KernelParam) -> tuple[Any, Kind]:
    """An argument as plain numbers (in tuples, if it has parts), and its kind."""
    try:
        return (value, ("constant", constant_key(value))) if param.is_constexpr else _read(value, param)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"argument `{param.name}`: {error}") from None


def _read(value: Any, param: KernelParam) -> tuple[Any, Kind]:
    if value is None:
        return None, ("constant", None)
    if isinstance(value, _NUMBERS):
        return _read_number(value.item() if isinstance(value, np.generic) else value, param)
    if isinstance(value, torch.Tensor):
        return _read_pointer(value, value.dtype, param)
    if isinstance(value, tuple):
        if param.parts and len(param.parts) != len(value):
            raise TypeError(f"its signature has {len(param.parts)} items, not {len(value)}")
        parts = list(map(read, value, param.parts)) if param.parts else [_read(item, param) for item in value]
        return tuple([number for number, _ in parts]), ("tuple", type(value), tuple([kind for _, kind in parts]))
    if isinstance(value, TensorDescriptor):
        return _read_descriptor(value, param)
    if isinstance(value, TensorWrapper):
        return _read_pointer(value.base, value.dtype, param)
    if isinstance(value, MockTensor | torch.dtype):
        return _read_pointer(None, MockTensor.wrap_dtype(value).dtype, param)
    _refuse_an_array(value)
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):  # a library's own stand-in for a tensor, in a warm-up
        _, (_, element, divisor, _) = _read_pointer(None, value.dtype, param)
        return 0, ("pointer", element, max(element.itemsize, min(divisor, DIVISORS[value.data_ptr() & 15])), None)
    if isinstance(value, (constexpr, t.Type, *_SYMBOLS)) or callable(value):
        return value, ("constant", constant_key(value))
    raise TypeError(
        f"a kernel takes tensors, arrays, numbers, None and tuples of them, not {type(value).__name__}: "
        + ("pass a tuple" if type(value) is list else "annotate the parameter with tl.constexpr if it is a constant")
    )


def _refuse_an_array(value: Any) -> None:
    """The dispatcher then has no key for the launch, which is how it comes to foreign.py."""
    if is_array(value):
        raise TypeError("an array must be turned into a tensor before it is read")


def _element(dtype: Any) -> t.DType:
    element = dtype if isinstance(dtype, t.DType) else _ELEMENTS.get(dtype)
    if element is None:
        raise TypeError(f"kernels have no type for {dtype}: pass a `.view()` of it as an integer or a real dtype")
    return element


def _read_pointer(tensor: Any, dtype: Any, param: KernelParam) -> tuple[int, Kind]:
    element = _element(dtype)
    if not isinstance(tensor, torch.Tensor):
        _refuse_an_array(tensor)
        return 0, ("pointer", element, element.itemsize if param.do_not_specialize_on_alignment else 16, None)
    if is_symbolic(tensor):
        return 0, ("pointer", element, 0, None)
    try:
        address = tensor.data_ptr()
    except RuntimeError as error:
        raise TypeError(f"a kernel needs a dense tensor with memory of its own. {error}") from None
    if not address and tensor.numel() and not tensor.is_meta:
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own: pass the plain tensor that it holds")
    divisor = min(DIVISORS[address & 15], element.itemsize if param.do_not_specialize_on_alignment else 16)
    return address, ("pointer", element, divisor, tensor.device)


def _read_number(value: Any, param: KernelParam) -> tuple[Any, Kind]:
    dtype = param.annotation_type
    if dtype is t.int1 or (dtype is None and isinstance(value, bool)):
        return bool(value), ("scalar", t.int1)
    is_float = dtype.is_floating() if dtype else isinstance(value, float)
    if is_float:
        if dtype is not t.float64 and abs(value) >= FLOAT32_OVERFLOW:
            value = math.copysign(math.inf, value)
        return float(value), ("scalar", dtype or t.float32)
    return _read_integer(value, dtype, param)


def _read_integer(value: Any, dtype: t.DType | None, param: KernelParam) -> tuple[int, Kind]:
    value = operator.index(value)
    if dtype is None:
        dtype = t.int32 if -(1 << 31) <= value < 1 << 31 else t.int64 if value < 1 << 63 else t.uint64
    if not dtype.holds(value):
        raise OverflowError(f"{value} does not fit in {dtype}")
    if param.do_not_specialize:
        return value, ("integer", dtype, 1, False, False)
    if value == 1:
        return value, ("one", dtype)
    divisor = 1 if param.do_not_specialize_on_alignment else DIVISORS[value & 15]
    return value, ("integer", dtype, divisor, value >= 0, 0 <= value <= LARGEST_SMALL)


def _read_descriptor(descriptor: TensorDescriptor, param: KernelParam) -> tuple[Any, Kind]:
    descriptor.validate()  # a configuration's pre_hook may have changed it
    address, base = _read(descriptor.base, param)
    if base[0] != "pointer":
        raise TypeError(f"a descriptor's base must be a tensor, not {type(descriptor.base).__name__}")
    if not base[2]:
        return address, base  # symbolic, so that nothing will be compiled for it
    shape, shape_kinds = zip(*[_read_integer(size, t.int32, param) for size in descriptor.shape])
    strides, stride_kinds = zip(*[_read_integer(stride, t.int64, param) for stride in descriptor.strides])
    fields = ("tuple", tuple, (base, ("tuple", tuple, shape_kinds), ("tuple", tuple, stride_kinds)))
    settings = tuple(descriptor.block_shape), descriptor.padding, bool(descriptor.round_f32_to_tf32)
    return (address, shape, strides), ("descriptor", fields, *settings)


def describe(name: str, value: Any, kind: Kind, const: bool = False) -> Any:
    """What the front end is told of an argument that `read` returned. The parts of `x` are named `x.0`, `x.1`..."""
    match kind:
        case "pointer", element, divisor, _:
            return Parameter(name, t.PointerType(element, const=const), max(divisor, element.itemsize))
        case "integer", dtype, divisor, non_negative, small:
            return Parameter(name, dtype, divisor, non_negative, LARGEST_SMALL if small else None)
        case "one", dtype:
            return Known(1, dtype)
        case "scalar", dtype:
            return Parameter(name, dtype)
        case "tuple", cls, kinds:
            parts = [describe(f"{name}.{n}", item, kind, const) for n, (item, kind) in enumerate(zip(value, kinds))]
            return getattr(cls, "_make", tuple)(parts)
        case "descriptor", fields, block_shape, *settings:
            base, shape, strides = describe(name, value, fields, const)
            return tensor_descriptor(base, shape, strides, known_shape(block_shape), *settings)
    return _plain_constant(value)


def _plain_constant(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return like(value, [_plain_constant(item) for item in value])
    return value.item() if isinstance(value, np.generic) else value


def without_device(kind: Kind) -> Kind:
    """The part of a kind that shapes the code: GPUs of one target share a binary."""
    match kind:
        case "pointer", *_:
            return kind[:3]
        case "tuple", cls, parts:
            return "tuple", cls, tuple(map(without_device, parts))
        case "descriptor", fields, *rest:
            return "descriptor", without_device(fields), *rest
    return kind


def passed(kind: Kind, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Kind]]:
    """The parts of an argument that the kernel receives at run time, in order, each with the indices that reach it."""
    if kind[0] == "tuple":
        for index, part in enumerate(kind[2]):
            yield from passed(part, (*path, index))
    elif kind[0] == "descriptor":
        yield from passed(kind[1], path)
    elif kind[0] not in ("constant", "one"):
        yield path, kind


def received(values: Sequence[Any], kinds: Sequence[Kind]) -> list[Any]:
    """The numbers that the binary gets, from the values and the kinds of a launch's arguments."""
    return [reduce(operator.getitem, path, value) for value, kind in zip(values, kinds) for path, _ in passed(kind)]
