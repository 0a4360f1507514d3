"""The cache on disk: one checksummed file for each entry. Whatever goes wrong here only costs a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

DEFAULT_LIMIT_MB = 2048
KERNEL, TUNING = "kernel", "tuning"

# Nothing else in the folder is ever read, counted or removed.
_OUR_FILES = re.compile(rf"[0-9a-f]{{64}}\.({KERNEL}|{TUNING})(\.[0-9a-f]{{16}}\.partial)?")
_CHECKSUM_BYTES = 32
_room: dict[Path, int] = {}  # what this process may write to a folder before it measures it again


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float


@dataclass(frozen=True)
class Usage:
    directory: Path
    kernels: int
    tunings: int
    size: int
    limit: int


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("TILEWRIGHT_CACHE_DIR") or os.path.join(home, "tilewright")))


def size_limit() -> int:
    text = os.environ.get("TILEWRIGHT_CACHE_MAX_MB") or str(DEFAULT_LIMIT_MB)
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        raise ValueError(f"TILEWRIGHT_CACHE_MAX_MB must be a number of megabytes, not {text!r}")
    return int(float(text) * 2**20)


def _checksum(path: Path, content: bytes) -> bytes:
    # With the name in it, a sound file in the wrong place is damage too.
    return hashlib.sha256(path.name.encode() + content).digest()


def read(key: str, kind: str) -> bytes | None:
    path = directory() / f"{key}.{kind}"
    try:
        data = path.read_bytes()
    except OSError:
        return None
    content = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != _checksum(path, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write(key: str, kind: str, content: bytes) -> None:
    folder, limit = directory(), size_limit()
    path, partial = folder / f"{key}.{kind}", folder / f"{key}.{kind}.{os.urandom(8).hex()}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(path, content) + content)
        partial.replace(path)
    except OSError:
        _remove(partial)
        return
    _room[folder] = min(_room.get(folder, 0), limit // 8) - len(content) - _CHECKSUM_BYTES
    if _room[folder] < 0:
        _room[folder] = limit - _evict(limit)


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True


def _evict(limit: int) -> int:
    """Bring a cache that is over `limit` well under it, least recently used first. Returns the size that is left."""
    found = entries()
    size = sum(entry.size for entry in found)
    if size > limit:
        for entry in sorted(found, key=lambda entry: entry.last_used):
            if size > limit * 7 // 8 and _remove(entry.path):
                size -= entry.size
    return size


def entries() -> list[Entry]:
    found = []
    with contextlib.suppress(OSError), os.scandir(directory()) as files:
        for file in files:
            with contextlib.suppress(OSError):  # another process may have just removed it
                if _OUR_FILES.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    found.append(Entry(Path(file.path), file.stat().st_size, file.stat().st_mtime))
    return found


def usage() -> Usage:
    found = entries()
    kernels, tunings = (sum(entry.path.suffix == f".{kind}" for entry in found) for kind in (KERNEL, TUNING))
    return Usage(directory(), kernels, tunings, sum(entry.size for entry in found), size_limit())


def clear() -> int:
    """Remove every entry, and say how many there were."""
    return sum(_remove(entry.path) for entry in entries())


class FileCacheManager:
    """Libraries subclass this to replace Triton's way of writing files. Tilewright never calls the subclass."""
