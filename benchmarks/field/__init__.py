"""Other people's kernels, unedited, under Triton and under Tilewright."""
