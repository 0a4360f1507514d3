"""One folder for each family of targets, and the interface and registry that they share."""
