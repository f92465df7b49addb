"""The code that `KFAC` and `KFACOptimizer` share: layers, capture, factors and ranks."""
