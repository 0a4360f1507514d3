"""A kernel written for the real Triton, which Dynamo found in the model and Inductor has copied into its code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..runtime import Autotuner, Config, JITFunction
from ..runtime.launch.generated import generate
from .launcher import grid_statements

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def _config(settings: Mapping[str, Any]) -> Config:
    options = {name: settings[name] for name in _OPTIONS if name in settings}
    return Config({name: value for name, value in settings.items() if name not in options}, **options)


class UserKernel:
    """It is launched as any autotuned kernel is, since nothing is promised of its arguments."""

    def __init__(self, function: JITFunction, decorator: Mapping[str, Any]) -> None:
        meta, self.facts = decorator["triton_meta"], decorator["inductor_meta"]
        configs = [_config(settings) for settings in decorator["configs"]] or [Config({})]
        tuned = {name for config in configs for name in config.all_kwargs()}
        constexprs = [param.name for param in function.params if param.is_constexpr and param.name not in tuned]
        self.constants = {name: meta["constants"][name] for name in constexprs if name in meta["constants"]}
        self.passed = [name for name in function.arg_names if name not in tuned and name not in self.constants]
        self.tuner = Autotuner(function, function.arg_names, configs, key=[], reset_to_zero=meta.get("reset_to_zero"))
        parameters = ", ".join([*self.passed, *self.facts.get("extra_launcher_args", ())])
        self.grids = []
        for config in configs:
            body = [f" {statement}" for statement in grid_statements(self.facts, config.all_kwargs())]
            grid = generate("grid", [f"def $function({parameters}):", *body, " return $x, $y, $z"], {})
            self.grids.append(({k: v for k, v in config.kwargs.items() if k in function.arg_names}, grid))

    def run(self, *arguments: Any, stream: Any = None) -> None:
        def grid(chosen: Mapping[str, Any]) -> tuple[int, int, int]:
            return next(find for blocks, find in self.grids if blocks.items() <= chosen.items())(*arguments)

        self.tuner[grid](**dict(zip(self.passed, arguments)), **self.constants)
