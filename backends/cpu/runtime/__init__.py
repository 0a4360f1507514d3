"""The launch: loading a kernel, its entry point, and sharing its programs among threads."""
