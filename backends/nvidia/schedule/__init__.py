"""Which warps do what, and when: warp specialisation, its budget, and the overlap of dots with other work."""
