"""How inline PTX spells its operands."""

CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
CONSTRAINTS |= {"ptr": "l", "ptr addrspace(1)": "l"}


def operand_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"
