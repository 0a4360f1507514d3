"""Reads the text of a PTX module that has one kernel."""

import re
import struct
from collections import ChainMap
from dataclasses import dataclass, field

from tilewright.compiler.ir import Location

_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\((.*?)\)(.*?)\{", re.DOTALL)
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.[a-z]+(?P<bits>\d+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)?\.align\s+\d+\s+)?(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*(?P<values>[^;]*))?"
)
_STATEMENT = re.compile(r"\s*(?:([{}])|\.loc\s+([^\n]*)|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?[\w%$]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_TOKEN = re.compile(r"[-!]?[\w%$.]+|\S")


class Unsupported(Exception):
    """Code that the executor has no model of."""


@dataclass(frozen=True)
class Register:
    index: int
    bits: int


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    size: int
    alignment: int
    contents: bytes = b""


@dataclass(frozen=True)
class Address:
    base: object
    offset: int = 0
    coordinates: tuple = ()  # of a box, where the base is a tensor map


@dataclass
class Instruction:
    """An operand is a name, an int, a float, an `Address`, or a tuple of operands."""

    name: str
    operands: tuple
    guard: str | None
    scope: ChainMap  # registers, variables, labels (an index) and tables of labels (a list)
    text: str
    line: int  # of the PTX
    location: Location | None  # in the kernel's source


@dataclass
class Kernel:
    target: str
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]  # such as reqntid
    variables: list[Variable] = field(default_factory=list)
    registers: list[Register] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)


def _number(token):
    if token[:2].lower() in ("0f", "0d") and len(token) in (10, 18):
        return int(token[2:], 16)  # a float's bits
    return float(token) if "." in token else int(token.rstrip("U"), 0)


def _variable(match):
    size, values = int(match["bits"]) // 8, re.findall(r"[-\w]+", match["values"] or "")
    count = 1 if match["count"] is None else int(match["count"] or 0)
    contents = b"".join(struct.pack("<Q", _number(value) % 2**64)[:size] for value in values)
    return Variable(match["space"], match["name"], size * count, int(match["align"] or size), contents)


def _operand(tokens):
    token = tokens.pop()
    if token in "{(":
        return _operands(tokens, "}" if token == "{" else ")")
    if token == "[":
        base, offset = _operand(tokens), 0
        while tokens[-1] == "+" or tokens[-1][0] == "-":
            offset += 0 if (term := tokens.pop()) == "+" else _number(term)
        coordinates = _operands(tokens, "]")
        return Address(base, offset, coordinates[0] if coordinates else ())
    if tokens and tokens[-1] == "|":
        tokens.pop()
        return token, tokens.pop()
    if token[0] == "-" or token[0].isdigit():
        return _number(token)
    if tokens and tokens[-1] == "+":  # a variable's address
        tokens.pop()
        return Address(token, _number(tokens.pop()))
    return token


def _operands(tokens, end):
    found = []
    while tokens[-1] != end:
        if tokens[-1] == ",":
            tokens.pop()
        else:
            found.append(_operand(tokens))
    tokens.pop()
    return tuple(found)


def _declare(kernel, scope, text):
    def add_register(name, bits):
        kernel.registers.append(register := Register(len(kernel.registers), bits))
        scope[name] = register

    if match := re.match(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", text, re.DOTALL):
        bits = int(match[1] or 1) * (2 if match[2] else 1)
        for name, count in re.findall(r"([\w%$]+)(?:<(\d+)>)?", match[3]):
            for suffix in range(int(count)) if count else [""]:
                add_register(f"{name}{suffix}", bits)
    elif (match := _VARIABLE.match(text)) and match["space"] == "param":  # of a call
        add_register(match["name"], int(match["bits"]))
    elif match:
        kernel.variables.append(variable := _variable(match))
        scope[variable.name] = variable
    elif not text.startswith(".pragma"):
        raise Unsupported(f"the directive `{text}`")


def parse(ptx):
    ptx = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), ptx)
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    (entry,) = _ENTRY.finditer(ptx)
    directives = re.findall(r"\.(\w+)([\d,\s]*)", entry[3])
    kernel = Kernel(
        re.search(r"\.target\s+(\w+)", ptx)[1],
        [_variable(match) for match in _VARIABLE.finditer(entry[2])],
        {name: tuple(map(int, re.findall(r"\d+", values))) for name, values in directives},
    )
    declared = map(_variable, _VARIABLE.finditer(ptx, 0, entry.start()))
    kernel.variables += [variable for variable in declared if variable.space != "param"]
    scope = ChainMap({}, {variable.name: variable for variable in kernel.variables + kernel.parameters})
    position, line, counted, location, label = entry.end(), 1, 0, None, None
    while len(scope.maps) > 1:
        match = _STATEMENT.match(ptx, position)
        position, (brace, place, new_label, text) = match.end(), match.groups()
        if brace:
            scope = scope.new_child() if brace == "{" else scope.parents
        elif place:
            file, row = place.split()[:2]
            location = Location(files[file], int(row), function=entry[1]) if int(row) else location
        elif new_label:
            label, scope[new_label] = new_label, len(kernel.instructions)
        elif text.startswith(".branchtargets"):
            scope[label] = re.findall(r"[\w$]+", text)[1:]
        elif text.startswith("."):
            _declare(kernel, scope, text)
        elif text:
            guard, name, rest = _INSTRUCTION.match(text).groups()
            line, counted = line + ptx.count("\n", counted, match.start(4)), match.start(4)
            operands = _operands([";", *reversed(_TOKEN.findall(rest))], ";")
            kernel.instructions.append(
                Instruction(name, operands, guard, scope, " ".join(text.split()), line, location)
            )
    return kernel
