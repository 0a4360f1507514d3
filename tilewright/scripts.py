"""Runs a user's script inside this process, for the commands that watch its launches."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path


def run_script(path: str | os.PathLike[str], arguments: Sequence[str] = ()) -> None:
    """As `python path arguments` would."""
    argv, search = sys.argv, list(sys.path)
    sys.argv = [os.fspath(path), *arguments]
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        # By its absolute path, so that kernels' source is still found if the script changes directory.
        runpy.run_path(os.path.abspath(path), run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise
    finally:
        sys.argv, sys.path[:] = argv, search
