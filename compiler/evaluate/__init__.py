"""One NumPy evaluator for both dialects: the interpreter on block IR, the simulator on lane IR."""
