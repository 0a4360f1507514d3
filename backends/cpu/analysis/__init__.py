"""What code generation asks of block IR: how indices step, which tiles are stored, and where loops may stop."""
