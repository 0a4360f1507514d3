"""The scalar unit's integer arithmetic, and branches."""

import operator

from .decoding import rule

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {"lg": operator.ne}


def _signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _reader(d, text, type):
    read, bits = d.scalar(text, type), int(type[1:])
    return (lambda wave: _signed(read(wave), bits)) if type[0] == "i" else read


def _field(value, place, bits, is_signed):
    first, width = place % bits, min(place >> 16 & 127, bits)
    field = value >> first & (1 << width) - 1
    return _signed(field, width) if is_signed and width else field


def _leading_zeros(value, bits):
    return bits - value.bit_length() if value else -1


_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
}
# Each takes the type's width first. These set SCC where the result is not zero,
_TESTED = {
    **{name: lambda bits, a, b, function=function: function(a, b) for name, function in _LOGIC.items()},
    "not": lambda bits, a: ~a,
    "abs": lambda bits, a: abs(a),
    "absdiff": lambda bits, a, b: abs(a - b),
    "lshl": lambda bits, a, b: a << b % bits,
    **dict.fromkeys(("lshr", "ashr"), lambda bits, a, b: a >> b % bits),
    "bcnt1_i32": lambda bits, a: a.bit_count(),
}
# and these leave it alone.
_UNTESTED = {
    "mov": lambda bits, a: a,
    **dict.fromkeys(("add_nc", "add"), lambda bits, a, b: a + b),
    **dict.fromkeys(("sub_nc", "sub"), lambda bits, a, b: a - b),
    "mul": lambda bits, a, b: a * b,
    "mul_hi": lambda bits, a, b: a * b >> 32,
    "brev": lambda bits, a: int(f"{a:0{bits}b}"[::-1], 2),
    "bfm": lambda bits, a, b: (1 << a % bits) - 1 << b % bits,
    "sext_i32": lambda bits, a: a,
    **dict.fromkeys(("ff1_i32", "ctz_i32"), lambda bits, a: (a & -a).bit_length() - 1),
    **dict.fromkeys(("flbit_i32", "clz_i32"), lambda bits, a: _leading_zeros(a if a >= 0 else ~a, bits)),
    **dict.fromkeys(("flbit", "cls"), lambda bits, a: _leading_zeros(a if a >= 0 else ~a, bits)),
}


def _setting(d, function, type, *texts):
    """`function` takes SCC and the sources, and returns the result and SCC."""
    write, reads = d.scalar_writer(d.operands[0]), [_reader(d, text, type) for text in texts or d.operands[1:]]

    def run(wave):
        result, wave.scc = function(wave.scc, *[read(wave) for read in reads])
        write(wave, result)

    return run


def _short(text, type):
    """The constant of an instruction with a k in its name."""
    return str(_signed(int(text, 0), 16)) if type[0] == "i" else text


@rule(r"s_(add|sub)(c|b|_co_ci|_co|k_co|k)?_([iu]32)")
def add_or_subtract(d, name, form, type):
    """SCC is the carry, or for a signed type the overflow."""
    sign, carries = 1 if name == "add" else -1, form in ("c", "b", "_co_ci")
    least = -(2**31) * (type == "i32")

    def total(scc, a, b):
        exact = a + sign * (b + (carries and scc))
        return exact, not least <= exact < least + 2**32

    in_place = (d.operands[0], _short(d.operands[1], type)) if "k" in (form or "") else ()
    return _setting(d, total, type, *in_place)


@rule(r"s_lshl(\d)_add_u32")
def shift_and_add(d, shift):
    return _setting(d, lambda scc, a, b: (total := (a << int(shift)) + b, total >= 2**32), "u32")


@rule(r"s_(mov|mul)k_i32")
def with_short_constant(d, name):
    texts = d.operands[0] if name == "mul" else "1", _short(d.operands[1], "i32")
    return _setting(d, lambda scc, a, b: (a * b, scc), "i32", *texts)


@rule(r"s_(min|max)_([iu]32)")
def extreme(d, name, type):
    wins = operator.lt if name == "min" else operator.ge
    return _setting(d, lambda scc, a, b: (a, True) if wins(a, b) else (b, False), type)


@rule(r"s_cselect_(b32|b64)")
def select(d, type):
    return _setting(d, lambda scc, a, b: (a if scc else b, scc), type)


@rule(r"s_bfe_([iu])(32|64)")
def extract(d, kind, bits):
    return _setting(d, lambda scc, a, b: (field := _field(a, b, int(bits), kind == "i"), field != 0), f"u{bits}")


@rule(r"s_bitset([01])_(b32|b64)")
def set_bit(d, value, type):
    def with_bit(scc, old, place):
        bit = 1 << place % int(type[1:])
        return old & ~bit | bit * int(value), scc

    return _setting(d, with_bit, type, *d.operands)


@rule(r"s_pack_([lh])([lh])_b32_b16")
def pack(d, low, high):
    first, second = 16 * (low == "h"), 16 * (high == "h")
    return _setting(d, lambda scc, a, b: (a >> first & 0xFFFF | b >> second << 16, scc), "b32")


@rule(r"s_(\w+)_saveexec_(b32|b64)")
def save_exec(d, name, type):
    if name not in _LOGIC:
        return None
    read, read_exec = d.scalar(d.operands[1], type), d.scalar(d.exec)
    write, write_exec = d.scalar_writer(d.operands[0]), d.scalar_writer(d.exec)

    def run(wave):
        old = read_exec(wave)
        write_exec(wave, _LOGIC[name](read(wave), old))
        write(wave, old)
        wave.scc = read_exec(wave) != 0

    return run


@rule(r"s_(cmp|cmpk|bitcmp)_?([a-z]{2}|[01])_([biu](?:32|64))")
def compare(d, form, name, type):
    left, right = d.operands[0], _short(d.operands[1], type) if form == "cmpk" else d.operands[1]
    a, b, bits = _reader(d, left, type), _reader(d, right, type), int(type[1:])
    holds = COMPARISONS.get(name) or (lambda value, place: value >> place % bits & 1 == int(name))

    def run(wave):
        wave.scc = holds(a(wave), b(wave))

    return run


@rule(r"s_getpc_b64")
def program_counter(d):
    write = d.scalar_writer(d.operands[0])
    return lambda wave: write(wave, 0)


@rule(r"s_(\w+)_([biu](?:8|16|32|64))")
def arithmetic(d, name, type):
    bits = int(type[1:])
    if function := _TESTED.get(name):
        return _setting(d, lambda scc, *values: (result := function(bits, *values), result % (1 << bits) != 0), type)
    if function := _UNTESTED.get(name):
        return _setting(d, lambda scc, *values: (function(bits, *values), scc), type)
    return None


@rule(r"s_branch|s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def branch(d, tested, value):
    target = d.executable.kernel.labels[d.operands[0]]
    if not tested:
        return lambda wave: target
    read, if_set = d.scalar({"scc": "src_scc", "vcc": d.vcc, "exec": d.exec}[tested]), value in ("1", "nz")
    return lambda wave: target if bool(read(wave)) == if_set else None


@rule(r"s_setpc_b64")
def long_branch(d):
    return d.scalar(d.operands[0])


@rule(r"s_endpgm")
def end(d):
    return lambda wave: len(wave.launch.executable.steps)


@rule(r"s_memrealtime|s_sendmsg_rtn_b64")
def clock(d):
    """Each iteration of a loop takes a millisecond, so that a wait with a time limit soon ends."""
    if d.name != "s_memrealtime" and "REALTIME" not in d.text:
        return None
    write = d.scalar_writer(d.operands[0])
    return lambda wave: write(wave, 100_000 * (1 + wave.iterations))


@rule(r"s_(nop|delay_alu|clause|setprio|sleep|wait_alu|waitcnt_depctr|set_inst_prefetch_distance|code_end)|v_nop")
@rule(r"s_(sendmsg)")
def hint(d, name):
    """Hints, and the stalls between dependent instructions, which are LLVM's to place."""
    if name == "sendmsg" and "DEALLOC_VGPRS" not in d.text:
        return None
    d.modifiers.clear()
    return lambda wave: None
