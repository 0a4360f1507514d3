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
_PATH_IN_LISTING = re.compile(r'"([^"\n]*)"(?: "([^"\n]*)")?')


def _moved(at: Location | None, moves: Sequence[tuple[Place, Place]]) -> Location | None:
    if at is None:
        return None
    file, line = at.file, at.line
    for old, new in moves:
        if file == old.file and old.first_line <= line <= old.last_line:
            file, line = new.file, line - old.first_line + new.first_line
            break
    return Location(file, line, at.column, at.end_column, at.function, _moved(at.caller, moves), at.in_library)


def _renamed_listing(text: str, names: Mapping[str, str]) -> str:
    def rename(match: re.Match[str]) -> str:
        parts = list(filter(None, match.groups()))
        if (new := names.get("/".join(parts))) is None:
            return match[0]
        return " ".join(f'"{part}"' for part in (posixpath.split(new) if len(parts) == 2 else [new]))

    return _PATH_IN_LISTING.sub(rename, text)


def relocated(artifact: Artifact, before: Sequence[Place], now: Sequence[Place]) -> Artifact:
    """Remarks and assertions follow their functions to the line. Line tables follow only to the file."""
    moves = list(zip(before, now))
    remarks = [dataclasses.replace(each, location=_moved(each.location, moves)) for each in artifact.remarks]
    metadata = dict(artifact.metadata)
    if sites := metadata.get("sites"):
        locations = [_moved(Location.from_dict(site["location"]), moves) for site in sites]
        metadata["sites"] = [site | {"location": at and dataclasses.asdict(at)} for site, at in zip(sites, locations)]
    names = {plain_path(old.file): plain_path(new.file) for old, new in reversed(moves) if old.file != new.file}
    if not names:
        return Artifact(artifact.binary, artifact.asm, metadata, remarks)
    asm = {stage: _renamed_listing(text, names) for stage, text in artifact.asm.items()}
    # Where no assembler is installed, the binary is the last listing.
    last = next(reversed(asm), None)
    if last and artifact.binary == artifact.asm[last].encode() + b"\0":
        binary = asm[last].encode() + b"\0"
    else:
        binary = with_renamed_files(artifact.binary, names)
    return Artifact(binary, asm, metadata, remarks)
