"""What code generation asks of block IR: which tiles are stored, where loops may stop, and what to prefetch."""
