"""TMA: which accesses use it, the tensor maps that describe them, and multicast within a cluster."""
