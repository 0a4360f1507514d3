"""`tw.alias_triton()`. It lasts as long as the process, so each test has a process of its own.

The tests that need the real Triton use the one that is installed, or the one in the folder $TRITON_SITE_PACKAGES.
"""

import importlib.util
import os
import textwrap

import pytest

PEER = os.environ.get("TRITON_SITE_PACKAGES")
needs_triton = pytest.mark.skipif(not (PEER or importlib.util.find_spec("triton")), reason="Triton is not installed")

ALIAS = """
from importlib import import_module
from importlib.metadata import version
import tilewright as tw
tw.alias_triton()
tw.alias_triton()
"""

LIBRARY = """
import importlib.util, pickle, unittest.mock
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda.libdevice import tanh
from triton.runtime import driver

assert triton.jit is tw.jit and tl is tw.language and import_module("triton") is triton is __import__("triton")
assert triton.__version__ == version("triton") == "3.9.0" != tw.__version__
tw.alias_triton(version="3.6.0")
tw.alias_triton()
assert triton.__version__ == version("triton") == "3.6.0"
assert importlib.util.find_spec("triton") and importlib.util.find_spec("triton.language.math")
with unittest.mock.patch("triton.cdiv", None):
    assert triton.cdiv is None

@triton.jit
def squash(x, n, BLOCK: tl.constexpr):
    for block in range(triton.cdiv(n, BLOCK)):
        i = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + i, tanh(tl.load(x + i, i < n)), i < n)

assert isinstance(squash, triton.runtime.JITFunction)
device = driver.active.get_active_torch_device()
x = torch.randn(100, device=device)
y = x.clone()
assert isinstance(squash[(1,)](y, 100, BLOCK=64), triton.compiler.CompiledKernel)
torch.testing.assert_close(y, x.tanh())
"""

PATHS = """
import pytest
for path in '''
    language language.core language.math language.standard language.target_info language.extra.libdevice
    language.extra.cuda language.extra.cuda.libdevice tools.tensor_descriptor tools.mxfp testing knobs runtime.jit
    runtime.driver runtime.autotuner runtime.errors runtime.cache compiler.compiler compiler.errors backends.compiler
    experimental profiler _C errors tools.ragged_tma backends.nvidia.compiler _C.libtriton experimental.gluon
    experimental.gluon.language experimental.gluon.language.nvidia.hopper
'''.split():
    scope = {}
    exec(f"import triton.{path}; import triton.{path} as module; reached = triton.{path}", scope)
    assert scope["module"] is scope["reached"] is import_module(f"triton.{path}"), path

from triton import *
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError as compile_error
from triton.runtime.errors import OutOfResources as resource_error
assert (autotune, compile_error, resource_error) == (tw.autotune, tw.CompilationError, tw.OutOfResources)
assert GPUTarget("cuda", 90, 32).arch == 90

assert issubclass(compile_error, triton.TritonError) and issubclass(resource_error, triton.errors.TritonError)
assert sum(backend.driver.is_active() for name, backend in triton.backends.backends.items() if name != "cpu") == 1
nvidia = triton.backends.nvidia.compiler
ptx = squash.compile(torch.float32, 100, 64, target="sm_100").asm["ptx"]
assert f".version {nvidia.ptx_get_version(nvidia.get_ptxas(100).version) / 10}" in ptx

for statement in "from triton.experimental import tle", "import triton.backends.amd", "import triton.lang.x":
    with pytest.raises(ImportError, match="Tilewright"):
        exec(statement)
"""

GLUON = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

STEP = tl.constexpr(3)
LAYOUT = gl.BlockedLayout([1], [32], [4], [0])

@triton.aggregate
class Scale:
    factor: tl.constexpr

    @triton.constexpr_function
    def __init__(self, factor):
        self.factor = tl.constexpr(factor)

    @gluon.jit
    def of(self, value):
        return value * self.factor

@gluon.jit
def count(out, SIZE: tl.constexpr, DTYPE: tl.constexpr, layout: gl.constexpr):
    at = gl.arange(0, SIZE, layout=layout)
    gl.store(out + at, plus_one(Scale(STEP).of(at)).to(tl.float32).to(DTYPE))

@triton.jit
def plus_one(value):
    return value + 1

class LibrarysTuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)

configs = [triton.Config({}, num_stages=stages) for stages in (1, 2)]
tuned = triton.heuristics({"SIZE": lambda _: 128})(LibrarysTuner(count, count.arg_names, configs, []))
"""

GLUON_IS_REFUSED = """
with pytest.raises(tw.CompilationError, match="count is written in Gluon"):
    tuned[(1,)](torch.zeros(128), DTYPE=tl.float32, layout=LAYOUT)
"""

GLUON_IS_HANDED_OVER = """
if device.type == "cuda" and not torch.version.hip:
    tuned[(1,)](out := torch.zeros(128, device=device), DTYPE=tl.float32, layout=LAYOUT)
    assert out.tolist() == list(range(1, 385, 3))
constants = {"SIZE": 128, "DTYPE": real_tl.float32, "layout": LAYOUT}
source = gluon._runtime.GluonASTSource(count, {"out": "*fp32", **dict.fromkeys(constants, "constexpr")}, constants)
assert "st.global" in real.compile(source, real.backends.compiler.GPUTarget("cuda", 90, 32)).asm["ptx"]
assert isinstance(count, real.JITFunction) and tuned.fn.warmup.__self__.fn is count
"""

TORCH_COMPILE = """
def model(x):
    import triton
    return (x * triton.cdiv(7, 2)).relu().sum()

torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), (x * 4).relu().sum())

def broken_model(x):
    for _ in range(2):
        torch._dynamo.graph_break()
        import triton
    return x

traced = torch._dynamo.utils.counters["frames"]["total"]
torch.compile(broken_model, backend="eager")(x)
assert torch._dynamo.utils.counters["frames"]["total"] == traced + 1, "the alias itself was traced"
"""

AS_PYTORCH = """
def as_pytorch(expression):
    return eval(expression, {"__name__": "torch._inductor.runtime.compile_tasks.generated", "importlib": importlib})
from torch.utils._triton import has_triton_package
"""

PYTORCH_HAS_NONE = """
assert not has_triton_package() and as_pytorch("importlib.util.find_spec('triton')") is None
with pytest.raises(ModuleNotFoundError):
    as_pytorch("importlib.import_module('triton.language')")
assert pytest.importorskip("triton") is triton
"""

PYTORCH_HAS_THE_REAL_ONE = """
real = as_pytorch("__import__('triton')")
assert has_triton_package() and real.jit is not tw.jit and real is as_pytorch("importlib.import_module('triton')")
assert as_pytorch("importlib.util.find_spec('triton')").origin == real.__file__
assert pickle.loads(pickle.dumps(real.runtime.Config)) is real.Config is not triton.Config

# Triton's compiler imports its own modules as it goes, from Python and from C.
real_tl = real.language
@real.jit
def fill(out):
    real_tl.store(out + real_tl.arange(0, 32), 1.0)

source = real.compiler.ASTSource(fill, {"out": "*fp32"})
assert "st.global" in real.compile(source, real.backends.compiler.GPUTarget("cuda", 90, 32)).asm["ptx"]
"""

TRITON_FIRST = """
import torch, torch._dynamo, triton.language, triton.experimental.gluon
"""


@pytest.fixture
def run(python, tmp_path):
    def run(*parts, **variables):
        (tmp_path / "script.py").write_text("".join(map(textwrap.dedent, parts)))
        done = python("script.py", cwd=tmp_path, TRITON_CACHE_DIR=str(tmp_path / "triton-cache"), **variables)
        assert done.returncode == 0, done.stderr

    return run


def test_with_no_triton_installed(run):
    # With a GPU in sight, torch.compile would want the real Triton.
    hide_triton = "import sys; sys.modules['triton'] = None"
    checks = LIBRARY, PATHS, GLUON, GLUON_IS_REFUSED, TORCH_COMPILE, AS_PYTORCH, PYTORCH_HAS_NONE
    run(hide_triton, ALIAS, *checks, CUDA_VISIBLE_DEVICES="")


@needs_triton
@pytest.mark.parametrize("before", ["", TRITON_FIRST], ids=["alias first", "triton first"])
def test_beside_the_real_triton(run, before):
    checks = LIBRARY, PATHS, TORCH_COMPILE, AS_PYTORCH, PYTORCH_HAS_THE_REAL_ONE, GLUON, GLUON_IS_HANDED_OVER
    run(before, ALIAS, *checks, path=PEER)
