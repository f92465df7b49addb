"""The kfac-pytorch backend, and its checkpoints."""
