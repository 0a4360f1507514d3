"""How a dot's operands pass through LDS without bank conflicts."""
