"""Kernels for real Triton to compile, with no GPU. Run as a script, it answers each line of JSON with another."""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def by_pointers(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, MAJOR: tl.constexpr):
    rows, columns, ks = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN), tl.arange(0, BK)
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, K, BK):
        k = start + ks
        at_a = rows[:, None] + k[None, :] * M if MAJOR == "mk" or MAJOR == "mn" else rows[:, None] * K + k[None, :]
        at_b = (
            k[:, None] * N + columns[None, :] if MAJOR == "kn" or MAJOR == "mn" else k[:, None] + columns[None, :] * K
        )
        left = tl.load(a + at_a, (rows[:, None] < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + at_b, (k[:, None] < K) & (columns[None, :] < N), 0.0)
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


@triton.jit
def by_descriptors(a, b, c, K, SPECIALISE: tl.constexpr):
    BM: tl.constexpr = c.block_shape[0]
    total = tl.zeros(c.block_shape, tl.float32)
    for k in tl.range(0, K, a.block_shape[1], warp_specialize=SPECIALISE):
        total = tl.dot(a.load([tl.program_id(0) * BM, k]), b.load([k, 0]), total)
    c.store([tl.program_id(0) * BM, 0], total.to(tl.float16))


@triton.jit
def attention(q, k, v, out, length, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    at_rows = tl.arange(0, BM)[:, None] * D + tl.arange(0, D)[None, :]
    queries, total = tl.load(q + at_rows), tl.zeros((BM, D), tl.float32)
    top, weight = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for start in range(0, length, BN):
        at_keys = (start + tl.arange(0, BN))[:, None] * D + tl.arange(0, D)[None, :]
        scores = tl.dot(queries, tl.load(k + at_keys).T) * (D**-0.5 * 1.4426950408889634)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(shares.to(tl.float16), tl.load(v + at_keys), total * decay[:, None])
        top, weight = new_top, weight * decay + tl.sum(shares, 1)
    tl.store(out + at_rows, total / weight[:, None])


@triton.jit
def _scales(source, start, K, ROWS: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, PACKED: tl.constexpr):
    """Packed ones come by descriptor, 128 rows × 4 blocks at a time, in the order that tcgen05.cp takes."""
    if PACKED:
        chunks = source.load([0, 0, start // BLOCK // 4, 0, 0])
        return chunks.reshape(1, COUNT // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(ROWS, COUNT)
    else:
        return tl.load(source + tl.arange(0, ROWS)[:, None] * (K // BLOCK) + start // BLOCK + tl.arange(0, COUNT))


@triton.jit
def scaled(a, a_scales, b, b_scales, c, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr,
           PACKED: tl.constexpr):  # fmt: skip
    SIDE: tl.constexpr = 128
    PER_A: tl.constexpr = 2 if A == "e2m1" else 1
    PER_B: tl.constexpr = 2 if B == "e2m1" else 1
    rows, total = tl.arange(0, SIDE), tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, K, SIDE):
        left = tl.load(a + rows[:, None] * (K // PER_A) + start // PER_A + tl.arange(0, SIDE // PER_A)[None, :])
        right = tl.load(b + rows[None, :] * (K // PER_B) + start // PER_B + tl.arange(0, SIDE // PER_B)[:, None])
        of_a = _scales(a_scales, start, K, SIDE, SIDE // BLOCK, BLOCK, PACKED)
        of_b = _scales(b_scales, start, K, SIDE, SIDE // BLOCK, BLOCK, PACKED)
        total = tl.dot_scaled(left, of_a, A, right, of_b, B, total)
    tl.store(c + rows[:, None] * SIDE + rows[None, :], total)


@triton.jit
def softmax(x, out, sums, N, BLOCK: tl.constexpr):
    """It also adds its rows up, in the type of `sums`."""
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * N + columns, columns < N
    row = tl.load(x + at, inside, float("-inf")).to(tl.float32)
    shares = tl.exp(row - tl.max(row))
    tl.store(out + at, shares / tl.sum(shares), inside)
    tl.atomic_add(sums + columns, row.to(sums.dtype.element_ty), inside, sem="relaxed")


def compiled(kernel, architecture, types, constants, options, small_tensors=False):
    """`architecture` is NVIDIA's number or AMD's name. On AMD, small tensors go through buffer instructions."""
    function = globals()[kernel]
    triton.knobs.amd.use_async_copy = options.pop("direct_loads", None)  # by default only gfx950 has them
    signature = dict(zip(function.arg_names, types)) | dict.fromkeys(constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n, type in enumerate(types) if not type.startswith("tensordesc")}
    for (n,), attributes in aligned.items() if small_tensors else ():
        attributes += [["tt.pointer_range", 32]] * types[n].startswith("*")
    is_amd, lanes = isinstance(architecture, str), 64 if str(architecture).startswith("gfx9") else 32
    target = GPUTarget("hip" if is_amd else "cuda", architecture, lanes)
    result = triton.compile(ASTSource(function, signature, constants, aligned), target, options)
    metadata, code = result.metadata, result.asm["amdgcn" if is_amd else "ptx"]
    maps = getattr(metadata, "tensordesc_meta", None) or []
    return {"code": code, "threads": lanes * metadata.num_warps, "shared": metadata.shared, "maps": maps}


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = compiled(*json.loads(line))
        except Exception as error:  # so that it fails one test, and not all that follow
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)
