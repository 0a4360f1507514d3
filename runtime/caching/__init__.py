"""The keys under which builds are cached, and finding the build for a launch."""
