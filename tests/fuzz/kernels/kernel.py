"""A kernel being written: its lines, its arguments, and a bound on every value, which keeps all results exact."""

import math
import re
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

# Every finite value is a whole number. A float never exceeds its type's limit here, so no sum rounds in any order.
LIMITS = {
    **{"float32": 2**22, "float64": 2**22, "float16": 2**11, "bfloat16": 2**8, "float8e4nv": 16, "float8e5": 8},
    **{"int32": 2**31, "int64": 2**63, "int16": 2**15, "int8": 2**7, "uint8": 2**8, "uint32": 2**32, "int1": 1},
    "uint16": 2**16,
}
DATA_BOUND = 3
_GUARD = 16  # elements after a buffer that is written

_HELPERS = """
@tw.jit
def finite(x):
    wide = x.to(tl.float32)
    return tl.where(tl.abs(wide) < float("inf"), wide, 0.0).to(x.dtype)


@tw.jit
def count_largest(a, m, b, n):
    return tl.maximum(a, b), tl.where(a >= b, m, 0) + tl.where(b >= a, n, 0)


@tw.jit
def compose(a, b, c, d):
    return a * c, b * c + d
"""


def is_float(dtype):
    return "float" in dtype


def itemsize(dtype):
    return int(re.search(r"\d+", dtype)[0]) // 8


@dataclass(frozen=True)
class Tile:
    """An expression whose elements are at most `bound` in size."""

    text: str
    shape: tuple
    dtype: str
    bound: int
    place: tuple = ()

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Index:
    """An integer expression whose values lie between `low` and `high`."""

    text: str
    low: int
    high: int
    narrow: bool = False  # its type is unsigned or short, so arithmetic on it could wrap

    def __str__(self):
        return self.text


@dataclass
class Buffer:
    """A tensor argument. The kernel may touch the elements from `low` to `high` of its pointer."""

    name: str
    dtype: str
    low: int
    high: int
    skew: int = 0  # how many elements the pointer is past an aligned address
    values: tuple = (-DATA_BOUND, DATA_BOUND)  # the range of the random data
    written: bool = False
    data: str = "whole"  # how data.py draws from `values`
    same_as: str | None = None  # the argument whose memory this one shares
    is_const: bool = False  # whether its parameter is annotated `tl.const`
    has_signed_zeros: bool = False  # whether 0 and -0 count as different results

    @property
    def lead(self):
        """How far the kernel moves the pointer first, so that negative offsets stay inside the tensor."""
        return -(self.low // 64) * 64

    @property
    def origin(self):
        return self.lead + self.skew

    @property
    def size(self):
        """One that is only read ends where its last element does."""
        return self.origin + self.high + 1 + _GUARD * self.written


@dataclass(frozen=True)
class Case:
    seed: int
    body: str
    arguments: tuple  # (name, a Buffer or a number)
    grid: tuple
    options: dict
    references: dict = field(default_factory=dict)  # for each buffer that is not held to the interpreter's result
    prelude: str = ""  # its own helpers and `launch`, which do the same work in a plainer way where `PLAIN` is true
    only_on: tuple = ()  # how the targets' names begin on which `PLAIN` is false, if not on all but the interpreter
    refusal: str = ""  # some words of the compilation error that it must raise

    @property
    def buffers(self):
        return [value for _, value in self.arguments if isinstance(value, Buffer)]

    @property
    def has_assembly(self):
        return "inline_asm" in self.prelude

    @property
    def has_launcher(self):
        return "def launch(" in self.prelude

    def is_plain_on(self, target):
        return target == "interpreter" or not target.startswith(self.only_on or "")

    def without(self, optimisations):
        return replace(self, options={**self.options, "disable": tuple(optimisations)})

    def source(self, package="tilewright"):
        helpers = [text for text in _HELPERS.strip().split("\n\n\n") if text.split()[2].split("(")[0] in self.body]
        helpers += ["PLAIN = tl.constexpr(False)", self.prelude.strip()] * bool(self.prelude)
        prelude = "".join(f"\n{text}\n\n" for text in helpers)
        constant = {buffer.name for buffer in self.buffers if buffer.is_const}
        parameters = ", ".join(name + ": tl.const" * (name in constant) for name, _ in self.arguments)
        header = f"import {package} as tw\nimport {package}.language as tl\n\n{prelude}"
        return f"{header}\n@tw.jit\ndef kernel({parameters}):\n{self.body}\n"

    def __str__(self):
        notes = [f"seed {self.seed}, grid {self.grid}, {self.options}"]
        notes += [str(value) if isinstance(value, Buffer) else f"{name} = {value}" for name, value in self.arguments]
        return self.source() + "\n\n" + "\n".join(f"# {note}" for note in notes)


class Kernel:
    """With `portable`, it keeps to what Triton accepts and promises."""

    def __init__(self, choices, portable):
        self.choices, self.portable = choices, portable
        self.pick, self.chance, self.between = choices.pick, choices.chance, choices.between
        self.moves, self.lines, self.arguments, self.names = [], [], [], 0
        self.options = {"num_warps": self.pick(4, 4, 4, 8, 8, 1, 2, 16)}
        if stages := self.pick(None, None, 1, 2, 3, 4, 5):
            self.options["num_stages"] = stages
        if self.choices.seed % 7 == 3 and not self.portable:  # these loops are too short to be split unasked
            self.options["split_sums"] = True
        self.grid, self.sizes = (1,), ()
        self.depth = 1
        self.repeats = 1  # the most times that the current line can run in one program
        self.in_loop = False  # whether `break` is allowed here
        self.tiles, self.unused = [], set()  # the variables in scope, and those that nothing reads yet
        self.variables = []  # the tiles that may be assigned to, within their bounds
        self.indices = []  # scalars that vary: the program's number and the loops' counters
        self.scratch, self.references = [], {}
        self.prelude, self.only_on, self.refusal = "", (), ""
        self.habits = set()  # what its kind asks of its loops and dots: see generate.py
        self.loop_start = (
            None  # a variable of the latest loop over tiles, and what it holds in the first iteration only
        )
        self.has_holes = self.chance(20) and not portable  # infinities and NaN among the floats that it reads
        self.is_tidy = self.chance(45)  # its tensors are aligned, as the fastest paths need
        self.is_regular = False
        self.focus = self.pick(None, None, "masks", "masks", "order", "overlap", "strides", "pitches")

    def keep_regular(self, percent):
        """With this chance, makes it a kernel that the deepest pipelines accept. Any one oddity may rule those out, and
        if each were drawn by itself, few kernels would have none."""
        percent = max(percent, 60) if self.habits else percent
        self.is_regular, warps, stages = self.chance(percent), self.pick(4, 8), self.pick(3, 2, 4)
        if self.is_regular:
            self.is_tidy, self.focus = True, None
            self.options.update(num_warps=warps, num_stages=stages)

    def leans(self, focus, percent):
        """A chance that is high in a kernel with this focus. Most faults take several unusual things of one sort."""
        return self.chance(65 if focus == self.focus else 0 if self.is_regular else percent)

    def height(self, usual):
        """The rows of a product's tile."""
        return 32 if "short" in self.habits else usual

    def start(self, grid):
        self.grid = grid
        self.say("pid = tl.program_id(0)" + (" * tl.num_programs(1) + tl.program_id(1)" if len(grid) > 1 else ""))
        self.indices.append(Index("pid", 0, math.prod(grid) - 1))

    def say(self, line):
        self.lines.append("    " * self.depth + line)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def assign(self, prefix, text):
        name = self.name(prefix)
        self.say(f"{name} = {text}")
        return name

    def let(self, tile):
        """Name an expression, and offer it to later statements."""
        named = Tile(self.assign("v", tile), tile.shape, tile.dtype, tile.bound, tuple(self.choices.path))
        self.tiles.append(named)
        self.unused.add(named)
        return named

    @contextmanager
    def block(self, header, repeats=1, in_loop=None):
        self.say(header)
        saved = self.repeats, self.in_loop, self.tiles[:], self.variables[:], self.indices[:]
        self.depth, self.repeats, first = self.depth + 1, self.repeats * max(repeats, 1), len(self.lines)
        self.in_loop = self.in_loop if in_loop is None else in_loop
        with self.choices.scope():
            yield
        if len(self.lines) == first:
            self.say("pass")
        self.depth -= 1
        self.repeats, self.in_loop, self.tiles, self.variables, self.indices = saved

    def buffer(self, dtype, low, high, aligned=False, **rest):
        skew = self.pick(0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 8) * (not self.is_tidy)
        if self.has_holes and is_float(dtype) and not rest.get("written"):
            rest.setdefault("data", "whole with holes")
        return self._passed(Buffer(self.name("p"), dtype, min(low, 0), max(high, 0), 0 if aligned else skew, **rest))

    def twin(self, buffer, shift=0):
        """The same tensor as another argument, or a view of it from `shift` elements on."""
        buffer.written = True
        return self._passed(replace(buffer, name=self.name("p"), same_as=buffer.name, skew=buffer.skew + shift))

    def _passed(self, buffer):
        self.arguments.append((buffer.name, buffer))
        if buffer.lead:
            self.moves.append(f"    {buffer.name} += {buffer.lead}")
        return buffer

    def number(self, value, from_memory=10):
        """A literal, an argument or a loaded scalar that has this value."""
        literal, loaded = not self.chance(70), self.chance(from_memory)
        dtype = "int32" if -(2**31) <= value < 2**31 else "int64"
        with self.choices.scope():
            if loaded:
                return self.assign("n", f"tl.load({self.buffer(dtype, 0, 0, values=(value, value)).name})")
        if literal and dtype == "int64":
            return f"tl.full((), {value}, tl.int64)"
        if literal:
            return f"({value})" if value < 0 else str(value)
        return self.argument(value)

    def argument(self, value):
        self.arguments.append((self.name("n"), value))
        return self.arguments[-1][0]

    def shape(self, rank=None):
        rank = self.pick(1, 1, 1, 2, 2, 2, 2, 2, 3, 0) if rank is None else rank
        with self.choices.scope():
            shape = [self.pick(*self.sizes) for _ in range(rank)]
        while not self.fits(shape):
            shape[shape.index(max(shape))] = min(self.sizes) if max(shape) > min(self.sizes) else 4
        return tuple(shape)

    def fits(self, shape):
        return len(shape) <= 3 and math.prod(shape) <= min(1024 * self.options["num_warps"], 8192)

    def dtype(self):
        common = ("int32", "float32", "float16")
        return self.pick(*common * 3, "bfloat16", "bfloat16", "int8", "int64", "int16", "uint8", "uint32", "float64")

    def case(self):
        body = "\n".join(self.moves + self.lines)
        body = body if self.has_holes else body.replace("finite(", "(")
        launch = tuple(self.arguments), self.grid, self.options
        return Case(self.choices.seed, body, *launch, self.references, self.prelude, self.only_on, self.refusal)


def result(text, shape, dtype, bound):
    """A tile of this bound, or of its type's whole range where an integer may have wrapped."""
    assert bound <= LIMITS[dtype] or not is_float(dtype), text
    return Tile(text, tuple(shape), dtype, min(bound, LIMITS[dtype]))


def finite(x):
    """x with 0 for infinities and NaN, for operations that leave open what those give."""
    return replace(x, text=f"finite({x})") if is_float(x.dtype) else x


def tamed(x, bound):
    """x, or if it may exceed `bound`, something smaller that still depends on all of it."""
    if x.bound <= bound:
        return x
    modulus = min(bound + 1, 61)
    modulus -= modulus > 3 and modulus % 2 == 0
    text = f"({finite(x)}.to(tl.int32) % {modulus}).to(tl.{x.dtype})" if is_float(x.dtype) else f"({x} % {modulus})"
    return Tile(text, x.shape, x.dtype, modulus - 1)


def cast(x, dtype):
    if x.dtype == dtype:
        return x
    if dtype == "int1":
        return Tile(f"({x} > {int(x.dtype[0] == 'u')})", x.shape, dtype, 1)
    if is_float(dtype):
        x = tamed(x, LIMITS[dtype])
        if "float8" in dtype and x.dtype != "float32":
            x = cast(x, "float32")
    elif is_float(x.dtype) and dtype != "int32" and (dtype[0] == "u" or x.bound >= LIMITS[dtype]):
        x = cast(x, "int32")  # out of range, a float's cast is unspecified, but an integer's wraps
    if not is_float(dtype) or "float8" in dtype:
        x = finite(x)
    wraps = dtype[0] == "u" and x.dtype[0] != "u"
    return result(f"{x}.to(tl.{dtype})", x.shape, dtype, LIMITS[dtype] if wraps else x.bound)


def along(text, axis, rank):
    """A line of elements, laid along one axis of a tile."""
    return f"{text}[{', '.join(':' if n == axis else 'None' for n in range(rank))}]" if rank > 1 else text
