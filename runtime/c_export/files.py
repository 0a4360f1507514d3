"""Writes a launcher's header and C file, around the part that the back end supplies."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from string import Template

from ...backends.c_launchers import CLauncher, c_string, c_type
from ...compiler.ir import Parameter
from ..build import Build
from .signature import Check, CParameter, c_parameters, identifier, overlap_checks

_HEADER = Template("""\
/*
$comment
 */
#ifndef TILEWRIGHT_${name}_H
#define TILEWRIGHT_${name}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Its fields are private. Once it is loaded, several threads may launch it at once. */
typedef struct {
$fields
} ${name}_kernel;

/* Each returns 0 on success. A negative result means that nothing was launched, and ${name}_error says why. */
int ${name}_load(${name}_kernel *kernel);
$launch;
int ${name}_unload(${name}_kernel *kernel);
const char *${name}_error(int result);

#ifdef __cplusplus
}
#endif

#endif
""")
_SOURCE = Template("""\
/* Written by Tilewright. ${name}.h says how to use it. */
#include "${name}.h"

#include <stddef.h>

#define loaded_kernel ${name}_kernel

$back_end
static const char *const refusals[] = {
$messages
};

const char *${name}_error(int result) {
    if (result >= 0) return result ? "the driver returned this error" : "success";
    return result >= -$count ? refusals[-result - 1] : "this is no result of ${name}";
}

int ${name}_load(loaded_kernel *kernel) {
    int status = open_binary(kernel);
    kernel->is_loaded = !status;
    return status;
}

int ${name}_unload(loaded_kernel *kernel) {
    if (!kernel->is_loaded) return 0;
    kernel->is_loaded = false;
    return close_binary(kernel);
}

$launch {
$checks
    if (!grid_x || !grid_y || !grid_z) return 0;
    const int64_t grid[3] = {grid_x, grid_y, grid_z};
${values}\
    void *arguments[] = {$addresses};
    return start_grid(kernel, $queue, grid, arguments);
}
""")
_WIDTH = 116  # of a comment's text


def _grid_checks(build: Build, launcher: CLauncher) -> list[Check]:
    limits = [min(limit, build.most_programs) for limit in build.backend.grid_limits(build.target)]
    limits[0] = min(limits[0], launcher.most_along_x)
    return [
        Check(f"grid_{axis} < 0 || grid_{axis} > {limit}", f"grid_{axis} must be from 0 to {limit}")
        for axis, limit in zip("xyz", limits)
    ]


def _comment(build: Build, launcher: CLauncher, parameters: Sequence[CParameter], checks: Sequence[Check]) -> str:
    identity = build.identity
    names = {parameter.name for parameter in build.parameters}
    constants = [
        f"{name} = {words}"
        for name, words in identity.arguments + identity.options
        if name not in names and not re.match(r"a \w+( of |$)|\w+, equal to ", words)
    ]
    paragraphs = [
        f"The kernel {identity.kernel}, compiled by Tilewright for {identity.target}"
        + (f", with {', '.join(constants)}." if constants else "."),
        *launcher.notes,
        "The kernel's types: " + (", ".join(f"{each.name} is {each.type.name}" for each in parameters) or "none") + ". "
        "A float of under 32 bits is passed as its bits. A grid with a zero in it does nothing.",
        "The binary is specialised, and a launch that breaks one of these rules is refused:",
        *(f"- {check.message}" for check in checks),
    ]
    if build.backend.needs_alias_groups:
        paragraphs.append(
            "Of overlaps, only equal pointers can be seen here. The caller must see to it that memory which is written "
            "through one pointer is not reached through another, except as allowed above; or else export the kernel "
            "that a launch with overlapping tensors returns."
        )
    lines: list[str] = []
    for paragraph in paragraphs:
        # The user's text must neither end the comment nor make a trigraph.
        plain = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", re.sub(r"[^ -~]|\\", "_", paragraph))
        lines += [""] * (bool(lines) and not plain.startswith("- ")) + textwrap.wrap(plain, _WIDTH)
    return "\n".join(f" * {line}".rstrip() for line in lines)


def _prototype(name: str, launcher: CLauncher, parameters: Sequence[str]) -> str:
    start = f"int {name}_launch("
    lines = [f"const {name}_kernel *kernel, {launcher.queue}, int64_t grid_x, int64_t grid_y, int64_t grid_z"]
    return start + f",\n{' ' * len(start)}".join([*lines, *parameters]) + ")"


def export(build: Build, folder: Path, name: str | None) -> tuple[Path, Path]:
    if name is None:
        name = identifier(build.identity.kernel)
    elif not isinstance(name, str) or name != identifier(name):
        raise ValueError(f"a launcher's name must be an identifier that C leaves to programs, not {name!r}")
    launcher = build.backend.c_launcher(build.artifact, build.parameters, build.options, build.requirements)
    if launcher is None:
        raise ValueError(f"kernels for {build.target.name} cannot be exported to C; those for NVIDIA, AMD and cpu can")
    parameters = c_parameters(build)
    passed = [each for each in parameters if isinstance(each.described, Parameter)]
    specialised = [check for each in parameters for check in each.checks()]
    specialised += [*overlap_checks(build, passed), *_grid_checks(build, launcher)]
    checks = [Check("!kernel->is_loaded", "the kernel is not loaded"), *specialised]
    messages = [*launcher.refusals, *(check.message for check in checks)]
    header = _HEADER.substitute(
        name=name,
        comment=_comment(build, launcher, parameters, specialised),
        fields="\n".join(f"    {field};" for field in (*launcher.fields, "bool is_loaded")),
        launch=_prototype(name, launcher, [each.declared_type + each.name for each in parameters]),
    )
    types = [c_type(each.type.name) for each in passed]
    source = _SOURCE.substitute(
        name=name,
        back_end=launcher.source,
        messages="\n".join(f"    {c_string(message)}," for message in messages),
        count=len(messages),
        launch=_prototype(name, launcher, [each.declared_type + each.variable for each in parameters]),
        checks="\n".join(
            f"    if ({check.fails_if}) return -{code};"
            for code, check in enumerate(checks, len(launcher.refusals) + 1)
        ),
        values="".join(
            f"    {type} v{n} = ({type}){each.variable};\n" for n, (type, each) in enumerate(zip(types, passed))
        ),
        addresses=", ".join(f"&v{n}" for n in range(len(passed))) or "NULL",
        queue=re.split(r"\W", launcher.queue)[-1],
    )
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / f"{name}.h", folder / f"{name}.c"
    for path, text in zip(paths, (header, source)):
        path.write_text(text, "ascii", newline="\n")
    return paths
