"""2D block copies: the instructions, which accesses can use them, and the rewrite."""
