"""The C counterpart of driver.py. It declares the little of HIP that it calls, so it needs none of ROCm's headers."""

from __future__ import annotations

from collections.abc import Sequence
from string import Template

from ...compiler.ir import Options
from ...compiler.ir.target import COMPACT_BYTES
from ..c_launchers import CLauncher, c_array, c_string, refuse_reports
from ..interface import Artifact
from .driver import MOST_THREADS

_SOURCE = Template("""\
/* From HIP's runtime API. */
int hipModuleGetFunction(void **function, void *module, const char *name);
int hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                          unsigned threads_z, unsigned shared, void *stream, void **arguments, void **extra);
int hipModuleLoadData(void **module, const void *image);
int hipModuleUnload(void *module);

$binary

static int close_binary(loaded_kernel *kernel) { return hipModuleUnload(kernel->module); }

static int open_binary(loaded_kernel *kernel) {
    int status = hipModuleLoadData(&kernel->module, binary);
    if (status) return status;
    status = hipModuleGetFunction(&kernel->function, kernel->module, $symbol);
    if (status) close_binary(kernel);
    return status;
}

static int start_grid(const loaded_kernel *kernel, void *stream, const int64_t grid[3], void **arguments) {
    return hipModuleLaunchKernel(kernel->function, (unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2],
                                 $threads, 1, 1, $shared, stream, arguments, NULL);
}
""")


def c_launcher(artifact: Artifact, options: Options, pointers: Sequence[str]) -> CLauncher:
    metadata = artifact.metadata
    refuse_reports(metadata["sites"])
    threads, shared, symbol = int(metadata["threads"]), int(metadata["shared"]), c_string(metadata["symbol"])
    notes = [
        "Compile as C11, and link with -lamdhip64. Load and launch with the same device current. `stream` is a "
        "hipStream_t, and a launch does not wait. A positive result is a hipError_t."
    ]
    if compact := [name for name in pointers if name in options.compact_arguments]:
        notes.append(
            f"Not checked: all that the kernel reaches through {', '.join(compact)} must lie within {COMPACT_BYTES} "
            "bytes of the pointer. For more, export a kernel that was compiled for a tensor of that size."
        )
    if not options.has_pinned_argument:
        notes.append("Not checked: atomics must not go to host memory. For that, compile with a pinned tensor.")
    source = _SOURCE.substitute(
        binary=c_array("binary", artifact.binary), symbol=symbol, threads=threads, shared=shared
    )
    return CLauncher(source, ["void *module, *function"], "void *stream", notes, most_along_x=MOST_THREADS // threads)
