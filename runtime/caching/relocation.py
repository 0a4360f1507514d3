"""Makes an artifact that was compiled in another folder, or on another machine, name the source where it is now."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence

from ...backends.interface import Artifact
from ...compiler.ir import Location
from ...compiler.llvm.line_table import plain_path
from .fingerprints import Place
from .line_tables import with_renamed_files

# How LLVM's and the assemblers' texts give a path: whole, or as a folder and a name.
_PATH_IN_LISTING = re.compile(r'(DIFile\(filename: |\.file\s+\d+ |\.asciz\s+)"([^"\n]*)"(?: "([^"\n]*)")?')


def _moved(at: Location | None, moves: Sequence[tuple[Place, Place]]) -> Location | None:
    if at is None:
        return None
    at = dataclasses.replace(at, caller=_moved(at.caller, moves))
    for old, new in moves:
        if at.file == old.file and old.first_line <= at.line <= old.last_line:
            return dataclasses.replace(at, file=new.file, line=at.line - old.first_line + new.first_line)
    return at


def _renamed_listing(text: str, names: Mapping[str, str]) -> str:
    def rename(match: re.Match[str]) -> str:
        directive, *parts = filter(None, match.groups())
        if (new := names.get("/".join(parts))) is None:
            return match[0]
        return directive + " ".join(f'"{part}"' for part in (posixpath.split(new) if len(parts) == 2 else [new]))

    return _PATH_IN_LISTING.sub(rename, text)


def relocated(artifact: Artifact, before: Sequence[Place], now: Sequence[Place]) -> Artifact:
    """Remarks and assertions follow their functions to the line. Line tables follow only to the file."""
    moves = list(zip(before, now))
    remarks = [dataclasses.replace(remark, location=_moved(remark.location, moves)) for remark in artifact.remarks]
    metadata = dict(artifact.metadata)
    if sites := metadata.get("sites"):
        locations = [_moved(Location.from_dict(site["location"]), moves) for site in sites]
        metadata["sites"] = [site | {"location": at and dataclasses.asdict(at)} for site, at in zip(sites, locations)]
    names = {plain_path(old.file): plain_path(new.file) for old, new in reversed(moves) if old.file != new.file}
    if not names:
        return Artifact(artifact.binary, artifact.asm, metadata, remarks)
    asm = {stage: _renamed_listing(text, names) for stage, text in artifact.asm.items()}
    # Where no assembler is installed, the binary is the last listing.
    as_binaries = {text.encode() + b"\0": stage for stage, text in list(artifact.asm.items())[-1:]}
    stage = as_binaries.get(artifact.binary)
    binary = asm[stage].encode() + b"\0" if stage else with_renamed_files(artifact.binary, names)
    return Artifact(binary, asm, metadata, remarks)
