"""How `@autotune` and `@heuristics` choose a launch's configuration."""
