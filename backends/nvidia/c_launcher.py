"""The C counterpart of driver.py. It declares the little of the driver's API that it calls, so it needs no toolkit."""

from __future__ import annotations

from collections.abc import Sequence
from string import Template

from ...compiler.cost.workload import workload_source
from ..c_launchers import CLauncher, c_array, c_string, c_type
from ..interface import Artifact
from .copies.tensor_maps import ALIGNMENT, LARGEST_PITCH, MAP_BYTES, OPERATORS, Formula, TensorMap
from .grid.shapes import BYTES_PER_WAVE, LEAST_SHARE, PLENTY_OF_BLOCKS, SHARES
from .targets import WARP

# CUtensorMapDataType's unsigned integers, by size, and CUtensorMapSwizzle, by the bytes in a row.
_ELEMENTS = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}

_DRIVER = """\
/* From the CUDA driver API. */
typedef struct {
    unsigned grid[3], block[3], shared;
    void *stream, *attributes;
    unsigned attribute_count;
} launch_config;
typedef struct {
    unsigned id;
    _Alignas(8) unsigned value[16];
} launch_attribute;
enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, MULTIPROCESSOR_COUNT = 16, L2_PROMOTION_128B = 2, INVALID_VALUE = 1 };
enum { COOPERATIVE = 2, CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
int cuCtxGetDevice(int *device);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuFuncSetAttribute(void *function, int attribute, int value);
int cuLaunchKernelEx(const launch_config *config, void *function, void **arguments, void **extra);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuModuleGetGlobal_v2(unsigned long long *address, size_t *size, void *module, const char *name);
int cuModuleLoadData(void **module, const void *image);
int cuModuleUnload(void *module);
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, void *function, int threads, size_t shared);
int cuOccupancyMaxActiveClusters(int *clusters, void *function, const launch_config *config);
int cuTensorMapEncodeTiled(void *map, int element, uint32_t rank, void *base, const uint64_t *extents,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill);
"""
_FUNCTIONS = Template("""\
static int close_binary(loaded_kernel *kernel) { return cuModuleUnload(kernel->module); }

static int open_binary(loaded_kernel *kernel) {
    int status = cuModuleLoadData(&kernel->module, binary);
${fallback}\
    if (status) return status;
    status = cuModuleGetFunction(&kernel->function, kernel->module, $symbol);
    if (!status) status = cuFuncSetAttribute(kernel->function, MAX_DYNAMIC_SHARED_SIZE_BYTES, $shared);
${opening}\
    if (status) close_binary(kernel);
    return status;
}

static int start_grid(const loaded_kernel *kernel, void *stream, const int64_t grid[3], void **arguments) {
    launch_attribute attributes[2];
    launch_config config = {{(unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2]}, {$threads, 1, 1}, $shared,
                            stream, attributes, 0};
    void *passed[$room] = {NULL};
    for (int n = 0; n < $count; n++) passed[n] = arguments[n];
${hidden}\
    return cuLaunchKernelEx(&config, kernel->function, passed, NULL);
}
""")
_FALLBACK = """\
    /* A cubin needs its own architecture, and a driver as new as its assembler. */
    if (status) status = cuModuleLoadData(&kernel->module, ptx);
"""
_MULTIPROCESSORS = """\
    int device = 0, multiprocessors = 0;
    if (!status) status = cuCtxGetDevice(&device);
    if (!status) status = cuDeviceGetAttribute(&multiprocessors, MULTIPROCESSOR_COUNT, device);
"""
_RESIDENT = Template("""\
    int each = 0;
    if (!status) status = cuOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel->function, $threads, $shared);
    kernel->resident = (int64_t)(each > 1 ? each : 1) * multiprocessors;
""")
_HALVED_GRID = Template("""\
    blocks = grid[0] * grid[1] * grid[2] * $cluster; /* each program has a whole cluster */
    if (blocks > INT32_MAX) blocks = INT32_MAX;
""")
_PERSISTENT_GRID = Template("""\
    /* Waves of as many whole clusters as the card holds at once share out the caller's grid. */
    int32_t programs[3] = {(int32_t)grid[0], (int32_t)grid[1], (int32_t)grid[2]};
    int64_t blocks = grid[0] * grid[1] * grid[2] + $cluster - 1;
    if (blocks > INT32_MAX) return INVALID_VALUE;
    double waves = (double)blocks * $loaded / $bytes_per_wave;
    int64_t most = kernel->resident * (waves < 1 ? 1 : waves < INT32_MAX ? (int64_t)waves : INT32_MAX);
$halving    config.grid[0] = (unsigned)((blocks < most ? blocks : most) / $cluster * $cluster);
    config.grid[1] = config.grid[2] = 1;
    for (int n = 0; n < 3; n++) passed[$count + n] = &programs[n];
""")
_PACKED_GRID = Template("""\
    /* Each warp runs $together of the caller's programs, and a large grid has several warps in a block. */
    int64_t most = (grid[0] + $together - 1) / $together, warps = grid[0] * grid[1] * grid[2] / ($plenty * $together);
    most = most < $most ? most : $most;
    warps = warps < 1 ? 1 : warps < most ? warps : most;
    int32_t programs = (int32_t)grid[0], packed = (int32_t)warps * $together;
    config.grid[0] = (unsigned)((grid[0] + packed - 1) / packed);
    config.block[0] = config.block[0] / $most * (unsigned)warps;
    config.shared = config.shared / $most * (unsigned)warps;
    passed[$count] = &programs;
    passed[$count + 1] = &packed;
""")
_ATTRIBUTE = Template("""\
    attributes[config.attribute_count++] = (launch_attribute){$name, {1}};
""")
_ROOM_FOR_CLUSTERS = Template("""\
    for (unsigned n = 0, sizes[] = {$shares}; !status && n < $choices; n++) {
        launch_attribute size = {CLUSTER_DIMENSION, {sizes[n], 1, 1}};
        launch_config config = {{sizes[n], 1, 1}, {$threads, 1, 1}, $shared, NULL, &size, 1};
        int clusters = 0, apart = multiprocessors / (int)sizes[n];
        /* A small partition of a card has no room for such a cluster. */
        if (cuOccupancyMaxActiveClusters(&clusters, kernel->function, &config)) clusters = 0;
        kernel->clusters[n] = clusters < apart ? clusters : apart;
    }
""")
_SPLIT_GRID = Template("""\
    /* Each program's sum goes to the largest cluster that it can keep busy, of those that the card has room for. */
    for (unsigned n = 0, sizes[] = {$shares}; n < $choices; n++) {
        if (grid[0] * grid[1] * grid[2] > kernel->clusters[n]) continue;
        if (n + 1 < $choices && $loaded < sizes[n] * $least_share.0) continue;
        config.grid[0] *= sizes[n];
        attributes[config.attribute_count++] = (launch_attribute){CLUSTER_DIMENSION, {sizes[n], 1, 1}};
        break;
    }
""")
_MAP_BASE = """\
    if (!status) status = cuModuleGetGlobal_v2(&kernel->map_base, NULL, kernel->module, "map_base");
"""
_MAP = Template("""\
    _Alignas(64) unsigned char map$n[$bytes];
    {
        /* The kernel tests the pitch too, and leaves the map unused if no map can hold it. */
        int64_t pitch = $pitch;
        uint64_t row = 0 <= pitch && pitch <= $largest ? (uint64_t)pitch * $itemsize : $alignment;
        const uint64_t extents[] = {$extents}, strides[] = {row, $strides};
        const uint32_t box[] = {$box}, steps[] = {$steps};
        int status = cuTensorMapEncodeTiled(map$n, $element, $rank, (void *)(uintptr_t)kernel->map_base, extents,
                                            strides, box, steps, 0, $swizzle, L2_PROMOTION_128B, 0);
        if (status) return status;
        passed[$place] = map$n;
    }
""")


def pitch_in_c(formula: Formula, types: Sequence[str]) -> str:
    """An int64_t. The arithmetic is unsigned, since signed overflow is undefined in C."""
    if isinstance(formula, int):
        return f"(int64_t){formula % 2**64}ull"
    if formula[0] == "argument":
        return f"(int64_t)*({c_type(types[formula[1]])} *)passed[{formula[1]:d}]"
    if formula[0] == "wrap":
        return f"(int64_t)(int{formula[2]:d}_t){pitch_in_c(formula[1], types)}"
    left, right = (pitch_in_c(operand, types) for operand in formula[1:])
    if formula[0] == "shr":
        return f"({left} >> {right})"
    return f"(int64_t)((uint64_t){left} {OPERATORS[formula[0]]} (uint64_t){right})"


def _encoding(n: int, description: TensorMap, place: int, types: Sequence[str]) -> str:
    def listed(numbers: Sequence[int]) -> str:
        return ", ".join(f"{number:d}" for number in numbers)

    return _MAP.substitute(
        n=n,
        place=place,
        bytes=MAP_BYTES,
        alignment=ALIGNMENT,
        pitch=pitch_in_c(description.pitch, types),
        element=_ELEMENTS[description.itemsize],
        itemsize=description.itemsize,
        largest=LARGEST_PITCH // description.itemsize,
        extents=listed(description.extents),
        strides=listed(description.strides(0)[1:]),
        box=listed(description.box),
        rank=len(description.box),
        steps=listed([1] * len(description.box)),
        swizzle=_SWIZZLES[description.swizzle],
    )


def c_launcher(artifact: Artifact) -> CLauncher:
    metadata, ptx = artifact.metadata, artifact.asm["ptx"].encode() + b"\0"
    types, maps = metadata["parameters"], [TensorMap(**fields) for fields in metadata["tensor_maps"]]
    figures = {name: int(metadata[name]) for name in ("threads", "shared", "cluster")} | {"count": len(types)}
    is_persistent, is_assembled = bool(metadata["persistent"]), artifact.binary != ptx
    is_packed = bool(metadata.get("packed"))
    warps = {"most": figures["threads"] // WARP, "together": int(metadata.get("packed", 0)), "plenty": PLENTY_OF_BLOCKS}
    packing = _PACKED_GRID.substitute(figures | warps) * is_packed
    arguments = [f"(double)*({c_type(type)} *)arguments[{n}]" for n, type in enumerate(types)]
    loaded = workload_source(() if metadata.get("cooperative") else metadata.get("workload", ()), arguments)
    halving = _HALVED_GRID.substitute(figures) * bool(metadata.get("halved"))
    waves = {"loaded": loaded, "bytes_per_wave": BYTES_PER_WAVE}
    persisting = _PERSISTENT_GRID.substitute(figures | waves, halving=halving) * is_persistent
    kinds = {"cooperative": "COOPERATIVE", "dependent": "PROGRAMMATIC_STREAM_SERIALIZATION"}  # never both
    attribute = "".join(_ATTRIBUTE.substitute(name=name) for kind, name in kinds.items() if metadata.get(kind))
    is_split = bool(metadata.get("split"))
    shares = {"shares": ", ".join(map(str, SHARES)), "choices": len(SHARES), "least_share": LEAST_SHARE}
    splitting = _SPLIT_GRID.substitute(shares, loaded=loaded) * is_split
    opening = _MULTIPROCESSORS * (is_persistent or is_split) + _RESIDENT.substitute(figures) * is_persistent
    opening += _ROOM_FOR_CLUSTERS.substitute(figures, **shares) * is_split + _MAP_BASE * bool(maps)
    first_map = len(types) + 3 * is_persistent + 2 * is_packed
    passed = [*types, *["int32"] * (first_map - len(types))]
    encodings = "".join(_encoding(n, description, first_map + n, passed) for n, description in enumerate(maps))
    functions = _FUNCTIONS.substitute(
        figures,
        symbol=c_string(metadata["symbol"]),
        fallback=_FALLBACK * is_assembled,
        opening=opening,
        hidden=attribute + persisting + splitting + packing + encodings,
        room=max(1, first_map + len(maps)),
    )
    images = [c_array("binary", artifact.binary), *[c_array("ptx", ptx)] * is_assembled]
    return CLauncher(
        "\n".join([_DRIVER, *images, "", functions]),
        ["void *module, *function", f"int64_t resident, clusters[{len(SHARES)}]", "unsigned long long map_base"],
        "void *stream",
        [
            "Compile as C11, and link with -lcuda (CUDA 12.3 or later). Load and launch with the same context current, "
            "as it is after cudaSetDevice. `stream` is a CUstream or a cudaStream_t, pointers are the device's, and a "
            "launch does not wait. A positive result is a CUresult."
        ],
    )
