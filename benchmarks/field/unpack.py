"""Takes the files that the cases need out of the libraries' wheels and source archives.

python -m benchmarks.field.unpack ARCHIVES DESTINATION
"""

from __future__ import annotations

import argparse
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from .libraries import LIBRARIES

PATTERNS = [pattern for library in LIBRARIES.values() for pattern in library.FILES]


def _members(archive: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            yield from ((name, partial(wheel.read, name)) for name in wheel.namelist())
        return
    with tarfile.open(archive) as source:
        for member in source:
            if member.isfile() and (file := source.extractfile(member)):
                yield member.name.partition("/")[2], file.read


def unpack(archives: Path, destination: Path) -> None:
    for archive in [*archives.glob("*.whl"), *archives.glob("*.tar.gz")]:
        for name, read in _members(archive):
            if ".." not in name.split("/") and any(fnmatchcase(name, pattern) for pattern in PATTERNS):
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                (destination / name).write_bytes(read())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archives", type=Path)
    parser.add_argument("destination", type=Path)
    unpack(**vars(parser.parse_args()))
