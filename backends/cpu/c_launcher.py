"""The C counterpart of runtime/loader.py.

The exported code is the very code that Python runs, as assembly inside the C file. Its entry point has the form of a
CPython builtin, so the C file supplies the few functions that it calls, as static ones, and needs no Python.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from string import Template

from ..c_launchers import CLauncher, c_string, c_type, refuse_reports
from ..interface import Artifact
from .portability import CONVENTION
from .runtime.loader import ARENAS, ENTRY

_MOST_THREADS = 1024
_ENTRY = "entry_point"  # the loader's name for it could be that of a launcher's own function
_REFUSALS = (
    "this processor lacks instructions that the kernel was compiled for: compile it with TILEWRIGHT_CPU set",
    f"threads must be from 1 to {_MOST_THREADS}",
    "there is not enough memory",
    "the grid has more than 2^62 programs",
)
# Where CPUID reports the features that LLVM may use by itself: their bits, by leaf, subleaf and register (EAX is 0).
# Intel's Software Developer's Manual, volume 2A, "CPUID"; and AMD's Programmer's Manual, volume 3, appendix E.
_CPUID = {
    (1, 0, 2): "sse3:0 ssse3:9 fma:12 cx16:13 sse4.1:19 sse4.2:20 movbe:22 popcnt:23 avx:28 f16c:29",
    (7, 0, 1): "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 adx:19 avx512ifma:21 avx512cd:28 avx512bw:30 avx512vl:31",
    (7, 0, 2): "avx512vbmi:1 avx512vbmi2:6 gfni:8 avx512vnni:11 avx512bitalg:12 avx512vpopcntdq:14",
    (7, 0, 3): "avx512fp16:23",
    (7, 1, 0): "avxvnni:4 avx512bf16:5 avxifma:23",
    (7, 1, 3): "avxvnniint8:4 avxneconvert:5 avxvnniint16:10 egpr:21",
    (0x80000001, 0, 2): "sahf:0 lzcnt:5 sse4a:6 xop:11 fma4:16 tbm:21",
}
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}  # the bits of XCR0 that say that the system saves them

_X86_TEST = Template("""\
#include <cpuid.h>

static int reports(unsigned leaf, unsigned subleaf, int word, unsigned bits) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) && (words[word] & bits) == bits;
}

static int has_instructions(void) {
    unsigned saved = 0, high, wanted = $saved;
    if (reports(1, 0, 2, 1u << 27)) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    return $tests;
}
""")
_SOURCE = Template("""\
#include <stdlib.h>

$has_instructions
/* What the kernel's code calls. A boxed number is the address of one of these. */
typedef union { uint64_t bits; double real; } boxed;
#define CALLED __attribute__((used)) static
CALLED uint64_t PyLong_AsUnsignedLongLongMask(const boxed *number) { return number->bits; }
CALLED double PyFloat_AsDouble(const boxed *number) { return number->real; }
CALLED void *PyObject_CallNoArgs(boxed *threads) { return threads; }
CALLED const void *Py_BuildValue(const char *format) { return format; }
CALLED void *PyErr_Occurred(void) { return NULL; }
CALLED void *PyErr_NoMemory(void) { return NULL; }
CALLED int PyErr_BadArgument(void) { return 0; }
CALLED void *PyEval_SaveThread(void) { return NULL; }
CALLED void PyEval_RestoreThread(void *state) { (void)state; }
CALLED void Py_DecRef(void *object) { (void)object; }
CALLED void *tilewright_arenas[$arenas];
#ifdef _OPENMP
#include <omp.h>
void GOMP_parallel(void (*work)(void *), void *job, unsigned threads, unsigned flags);
CALLED void (*tilewright_openmp[3])(void) = {
    (void (*)(void))GOMP_parallel, (void (*)(void))omp_get_thread_num, (void (*)(void))omp_get_num_threads};
#else
CALLED void (*tilewright_openmp[3])(void);
#endif

void *$entry(boxed *threads, boxed **arguments, int64_t count);
__asm__(
$assembly
);

static int open_binary(loaded_kernel *kernel) {
    (void)kernel;
    return has_instructions() ? 0 : -1;
}

static int close_binary(loaded_kernel *kernel) {
    (void)kernel;
    for (int n = 0; n < $arenas; n++) free(__atomic_exchange_n(&tilewright_arenas[n], NULL, __ATOMIC_ACQ_REL));
    return 0;
}
$widening
static int start_grid(const loaded_kernel *kernel, int threads, const int64_t grid[3], void **arguments) {
    (void)kernel, (void)arguments;
    if (threads < 1 || threads > $most_threads) return -2;
    if (grid[0] * grid[1] > (INT64_C(1) << 62) / grid[2]) return -4;
    boxed team_size = {(uint64_t)threads}, numbers[$count], *passed[$count];
    for (int n = 0; n < $count; n++) passed[n] = &numbers[n];
    for (int n = 0; n < 3; n++) numbers[n].bits = (uint64_t)grid[n];
${boxing}\
    return $entry(&team_size, passed, $count) ? 0 : -3;
}
""")
_WIDENING = """
/* The value of a 16-bit float with so many bits of fraction. */
static double widened(uint16_t bits, int fraction_bits) {
    int top = 0x7fff >> fraction_bits, exponent = (bits & 0x7fff) >> fraction_bits;
    int fraction = bits & ((1 << fraction_bits) - 1);
    boxed scale = {(uint64_t)(1023 + (exponent ? exponent : 1) - top / 2 - fraction_bits) << 52};
    double value = (fraction + (exponent ? 1 << fraction_bits : 0)) * scale.real;
    if (exponent == top) value = fraction ? __builtin_nan("") : __builtin_inf();
    return bits >> 15 ? -value : value;
}
"""
_FRACTION_BITS = {"fp16": 10, "bf16": 7}


def _has_instructions(requirements: Sequence[str]) -> str:
    if "linux on x86_64" not in requirements:
        return "static int has_instructions(void) { return 1; }\n"
    tests = ["(saved & wanted) == wanted"]
    for (leaf, subleaf, register), features in _CPUID.items():
        places = (feature.split(":") for feature in features.split())
        if bits := sum(1 << int(bit) for name, bit in places if name in requirements):
            tests.append(f"reports({leaf:#x}, {subleaf}, {register}, {bits:#x})")
    saved = max((bits for name, bits in _SAVED_REGISTERS.items() if name in requirements), default=0)
    return _X86_TEST.substitute(saved=hex(saved), tests="\n        && ".join(tests))


def _as_inline_assembly(assembly: str) -> str:
    """With no global symbol, so that several kernels link together, and no label that the C compiler might also use."""
    kept = [line.strip().replace("\t", " ") for line in assembly.replace(ENTRY, _ENTRY).splitlines()]
    kept = [line for line in kept if line and not line.startswith((".file", ".globl", "#", "//"))]
    kept = [line if line.startswith(".asci") else re.sub(r"(?<![\w.])\.L", ".Lkernel_", line) for line in kept]
    lines = [".pushsection .text", *kept, ".popsection"]
    return "\n".join(f'    {c_string(line)[:-1]}\\n"' for line in lines)


def _boxing(n: int, type: str) -> str:
    number, value = f"numbers[{3 + n}]", f"*({c_type(type)} *)arguments[{n}]"
    if type.startswith("fp8"):
        raise ValueError(f"a CPU kernel with a scalar of the type {type} cannot be exported: take a tl.float32")
    if type in _FRACTION_BITS:
        return f"    {number}.real = widened({value}, {_FRACTION_BITS[type]});\n"
    return f"    {number}.real = {value};\n" if type.startswith("fp") else f"    {number}.bits = (uint64_t){value};\n"


def c_launcher(artifact: Artifact, types: Sequence[str], requirements: Sequence[str]) -> CLauncher:
    refuse_reports(artifact.metadata["sites"])
    if not any(requirement.startswith("linux on ") for requirement in requirements):
        raise ValueError("a CPU kernel can be exported to C only on Linux")
    source = _SOURCE.substitute(
        has_instructions=_has_instructions(requirements),
        arenas=len(ARENAS),
        entry=_ENTRY,
        assembly=_as_inline_assembly(artifact.asm["assembly"]),
        widening=_WIDENING * any(type in _FRACTION_BITS for type in types),
        most_threads=_MOST_THREADS,
        count=3 + len(types),
        boxing="".join(_boxing(n, type) for n, type in enumerate(types)),
    )
    checked = "Loading checks" if "linux on x86_64" in requirements else "Nothing checks"
    notes = [
        "Compile with GCC or Clang, without link-time optimisation, and link with -pthread -lm. A launch returns when "
        "the kernel has finished. It runs on at most `threads` threads: OpenMP's if this file is compiled with "
        "-fopenmp, and otherwise new ones.",
        f"It was compiled for: {', '.join(name for name in requirements if name != CONVENTION)}. "
        f"{checked} that the processor has the instructions.",
    ]
    return CLauncher(source, [], "int threads", notes, _REFUSALS)
