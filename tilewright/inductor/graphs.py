"""Hands a graph to Inductor, with the settings under which all its kernels come to us."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..runtime import targets
from ..runtime.caching.fingerprints import OWN_CODE, digest
from ..runtime.pytorch import internals
from . import overrides
from .choices import Choices
from .kernel import compiling_together
from .wide_products import widen_products

_SETTINGS = {
    "cpu_backend": "triton",
    "cuda_backend": "triton",
    "compile_threads": 1,  # Inductor's own workers would import Triton
    "bundle_triton_into_fx_graph_cache": False,
    "enable_caching_generated_triton_templates": False,  # its key does not say whose imports the text has
}
# Inductor's way of timing a fusion works only on a GPU, and only there does it add a bias to its convolution templates.
_WITHOUT_A_GPU = {"benchmark_fusion": False, "benchmark_epilogue_fusion": False, "max_autotune_conv_backends": "ATEN"}
# Each of these has Inductor compile or launch kernels by itself.
_REFUSED = (
    *("cpp_wrapper", "fx_wrapper", "autotune_in_subproc", "profile_bandwidth"),
    *("triton.multi_kernel", "triton.autotune_at_compile_time", "triton.native_matmul", "triton.proton_profiling"),
)


def _settings(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    given = internals.InductorOptions(mode, options, None).config
    current = internals.config.get_config_copy() | given
    for name in (*_SETTINGS, *_REFUSED):
        if name not in current and name in _SETTINGS:
            raise internals.UnsupportedPyTorch(f"Inductor's option {name}")
        if name in _REFUSED and current.get(name):
            raise ValueError(f'backend="tilewright" cannot honour Inductor\'s option {name}: turn it off')
    without_cpp = [name for name in current["max_autotune_gemm_backends"].split(",") if name.strip().upper() != "CPP"]
    return given | _SETTINGS | {"max_autotune_gemm_backends": ",".join(without_cpp)}


@contextlib.contextmanager
def _for_tilewright(target: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(overrides.active())
        stack.enter_context(compiling_together())
        if type(internals.V.choices) is internals.InductorChoices:  # the user has none of their own
            stack.enter_context(internals.V.set_choices_handler(Choices(target)))
        yield


class Backend:
    """What `torch.compile` takes as `backend`."""

    __name__ = "tilewright"

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        settings, target = _settings(mode, options), targets.chosen_target()
        if all(value.is_cpu for value in example_inputs if isinstance(value, torch.Tensor)):
            settings |= _WITHOUT_A_GPU
        # The tag is part of every key of Inductor's and AOTAutograd's caches.
        tag = f"{torch.compiler.config.cache_key_tag} tilewright {digest(OWN_CODE, target)}"

        def compile_part(part: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            """The backward graph comes here at the first `backward()`, long after the call below has returned."""
            with torch.compiler.config.patch(cache_key_tag=tag), _for_tilewright(target):  # type: ignore[attr-defined]
                widen_products(part)
                return internals.compile_fx_inner(part, *args, **kwargs)

        with torch.compiler.config.patch(cache_key_tag=tag), _for_tilewright(target):  # type: ignore[attr-defined]
            return internals.compile_fx(graph, example_inputs, inner_compile=compile_part, config_patches=settings)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        if torch.cuda.is_initialized():
            internals.reset_cudagraph_trees()
