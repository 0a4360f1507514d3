"""What the language's functions share: their source, their values, type promotion, and the trace in progress."""
