"""What is `KFACOptimizer`'s own: its state, its effort, and the steps that it takes."""
