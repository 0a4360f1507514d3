"""Passes from IR to IR. Each is a plain function; a back end lists those that it wants."""
