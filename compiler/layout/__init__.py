"""Where a tile's elements live: linear maps over F2 between an element's index and its place in the hardware.

Every size is a power of two, so an element's row-major index is a string of bits, each belonging to one axis. A layout
says what each bit becomes. (Zhou et al., "Linear Layouts", 2025.)
"""
