"""Settings: how one is declared, read from flags and files, and merged with the others."""
