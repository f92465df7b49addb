"""Reading data sets, and serving their examples by number."""
