"""Facts about block IR. Nothing here changes a function."""
