"""Code that saves memory traffic or hides it: prefetching, non-temporal stores and the packed-operand cache."""
