"""The bridge to PyTorch: launches inside the graphs of `torch.compile` and `torch.export`."""
