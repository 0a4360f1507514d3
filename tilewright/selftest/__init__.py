"""`tilewright selftest`: checks a target against PyTorch, and finds the setting that avoids what fails.

The checks run in a child process (`worker.py`), since a wrong kernel can end or hang the process that launched it.
"""
