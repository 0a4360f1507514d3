"""What the compiler makes of a launch: when it may start, and how its work is shared among blocks."""
