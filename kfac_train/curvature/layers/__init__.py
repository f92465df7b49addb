"""Which weights are matrices, and how each gives rows."""
