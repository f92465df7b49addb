"""The arms: each one's builder, defaults and search space."""
