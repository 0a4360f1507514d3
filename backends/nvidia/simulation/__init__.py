"""What NVIDIA's own instructions do, for the simulator."""
