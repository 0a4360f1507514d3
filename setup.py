"""Tells setuptools that four of the package's folders are at the top. All else is in pyproject.toml.

A build must not rely on the links to them in tilewright/, because Git on Windows checks a link out as a text file.
"""

from setuptools import find_packages, setup

FOLDERS = {f"tilewright.{name}": name for name in ("backends", "compiler", "language", "runtime")}
FOLDERS = {"tilewright": "tilewright", **FOLDERS}
inner = {f"{package}.{name}" for package, folder in FOLDERS.items() for name in find_packages(folder)}
setup(packages=sorted({*FOLDERS, *inner}), package_dir=FOLDERS)
