"""The matrix instructions: which one a dot gets, and what its registers and lanes stand for."""
