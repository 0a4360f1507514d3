"""The CPU's own passes from block IR to block IR."""
