"""The operators for DTensors and for FlopCounterMode. What imports `torch.distributed.tensor` loads at first use."""
