"""What is `KFAC`'s own: factors that are inverted, and gradients that are rewritten."""
