"""The matrix instructions: which one a dot gets, and how its operands reach it."""
