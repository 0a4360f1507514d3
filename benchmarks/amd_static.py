"""`benchmarks.static` for the AMD targets alone."""

import sys

from .static import TARGETS, main

if __name__ == "__main__":
    sys.exit(main([target for target in TARGETS if target.startswith("gfx")]))
