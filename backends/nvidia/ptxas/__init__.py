"""PTX to a cubin. `assembler.py` runs ptxas, and `occupancy.py` runs it again for fewer registers. Before that,
`constant_operands.py` and `sign_changes.py` each rewrite PTX that it compiles to wrong answers."""
