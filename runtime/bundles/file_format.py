"""Reads and writes the file that docs/contributing/bundle-format.md specifies: only JSON, zlib and binaries."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any, TypeVar

from ...backends.interface import Artifact
from ...compiler.ir import Remark
from ..caching.fingerprints import Place
from ..errors import BundleError
from .identity import Identity, Words

VERSION = 1
_MAGIC = b"tilewright bundle "
_LARGEST_PART = 1 << 30  # bytes, unpacked
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Binary:
    identity: Identity
    requires: tuple[str, ...]  # see `Backend.requirements`
    written: frozenset[int]
    most_programs: int
    places: tuple[Place, ...]
    artifact: Artifact


@dataclasses.dataclass(frozen=True)
class Tuning:
    identity: Identity
    config: Words
    timed_on: str | None  # the device; None if this is merely the first configuration that fits


@dataclasses.dataclass(frozen=True)
class Bundle:
    """What `tw.load_bundle` read."""

    path: Path
    release: str  # of Tilewright, that built it
    binaries: list[Binary] = dataclasses.field(repr=False)
    tunings: list[Tuning] = dataclasses.field(repr=False)

    @property
    def targets(self) -> list[str]:
        return sorted({binary.identity.target for binary in self.binaries})

    @property
    def kernels(self) -> list[str]:
        return sorted({binary.identity.kernel for binary in self.binaries})


def _identity_fields(identity: Identity) -> dict[str, Any]:
    return vars(identity) | {"arguments": dict(identity.arguments), "options": dict(identity.options)}


def write(bundle: Bundle) -> None:
    """By rename, so that a reader never sees half of it."""
    data = bytearray()

    def stored(content: bytes) -> list[int]:
        start = len(data)
        data.extend(zlib.compress(content))
        return [start, len(data)]

    def binary_fields(binary: Binary) -> dict[str, Any]:
        artifact = binary.artifact
        return _identity_fields(binary.identity) | {
            "requires": binary.requires,
            "written": sorted(binary.written),
            "most_programs": binary.most_programs,
            "places": binary.places,
            "metadata": artifact.metadata,
            "remarks": [dataclasses.asdict(remark) for remark in artifact.remarks],
            "binary": stored(artifact.binary),
            # A driver may fall back on the last listing. The others are only for people, and are large.
            "listings": {stage: stored(text.encode()) for stage, text in list(artifact.asm.items())[-1:]},
        }

    index = {
        "release": bundle.release,
        "binaries": [binary_fields(binary) for binary in bundle.binaries],
        "tunings": [
            _identity_fields(tuning.identity) | {"config": dict(tuning.config), "timed_on": tuning.timed_on}
            for tuning in bundle.tunings
        ],
    }
    body = json.dumps(index).encode() + b"\n" + data
    partial = bundle.path.with_name(f"{bundle.path.name}.{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(b"%b%d\n%b\n%b" % (_MAGIC, VERSION, hashlib.sha256(body).hexdigest().encode(), body))
        partial.replace(bundle.path)
    finally:
        partial.unlink(missing_ok=True)


def _typed(value: Any, cls: type[T]) -> T:
    if type(value) is not cls:
        raise TypeError(f"{ascii(value)[:40]} is not of the type {cls.__name__}")
    return value


def _texts(values: Any) -> tuple[str, ...]:
    return tuple(_typed(value, str) for value in _typed(values, list))


def _words(fields: Any) -> Words:
    return tuple((name, _typed(text, str)) for name, text in _typed(fields, dict).items())


def _identity(fields: Any) -> Identity:
    kernel, target, source = (_typed(fields[name], str) for name in ("kernel", "target", "source"))
    arguments, options = _words(fields["arguments"]), tuple(sorted(_words(fields["options"])))
    traced = None if fields["traced"] is None else _typed(fields["traced"], str)
    return Identity(kernel, target, source, arguments, options, tuple(map(_texts, fields["overlaps"])), traced)


def _binary(fields: Any, data: memoryview) -> Binary:
    def stored(start: int, end: int) -> bytes:
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(data[start:end], _LARGEST_PART)
        if not unpacker.eof:
            raise ValueError("a stored part has no end")
        return content

    listings = {stage: stored(*span).decode() for stage, span in _typed(fields["listings"], dict).items()}
    remarks = [Remark.from_dict(each) for each in fields["remarks"]]
    return Binary(
        _identity(fields),
        _texts(fields["requires"]),
        frozenset(_typed(place, int) for place in fields["written"]),
        _typed(fields["most_programs"], int),
        tuple(
            Place(_typed(file, str), _typed(first, int), _typed(last, int)) for file, first, last in fields["places"]
        ),
        Artifact(stored(*fields["binary"]), listings, _typed(fields["metadata"], dict), remarks),
    )


def read(path: Path) -> Bundle:
    """Keys that this release does not know are passed over."""
    with path.open("rb") as file:
        first_line = re.fullmatch(re.escape(_MAGIC) + rb"([0-9]{1,9})(\r?)\n", file.readline(64))
        if not first_line:
            raise BundleError(f"{path} is not a bundle, or its start is damaged: make one with `tilewright bundle`")
        if first_line[2]:
            raise BundleError(f"the bundle {path} is damaged: its line ends were converted, so copy it as binary")
        if (version := int(first_line[1])) != VERSION:
            raise BundleError(
                f"the bundle {path} has version {version} of the format, and this release reads version {VERSION}: "
                "upgrade Tilewright, or build the bundle again"
            )
        checksum, body = file.readline(65), file.read()
    if checksum != hashlib.sha256(body).hexdigest().encode() + b"\n":
        raise BundleError(f"the bundle {path} is truncated or edited, for its checksum is wrong: copy it again")
    try:
        end = body.index(b"\n")
        index, data = json.loads(body[:end]), memoryview(body)[end + 1 :]
        binaries = [_binary(fields, data) for fields in index["binaries"]]
        tunings = [Tuning(_identity(each), _words(each["config"]), each["timed_on"]) for each in index["tunings"]]
        return Bundle(path, _typed(index["release"], str), binaries, tunings)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError, zlib.error) as error:
        raise BundleError(f"the bundle {path} is malformed ({type(error).__name__}: {error}): build it again") from None
