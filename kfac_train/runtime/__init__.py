"""What every part uses to run: errors, the terminal, files, ranks, options and sums."""
