"""The suite: `KFACOptimizer` with no settings against tuned rivals, on many small problems."""
