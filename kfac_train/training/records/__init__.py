"""What a run reports as it goes."""
