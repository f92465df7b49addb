from optimizer_runs import rung  # noqa: F401
