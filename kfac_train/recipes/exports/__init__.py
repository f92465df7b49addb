"""The forms in which `export` writes a model. None of them needs this package to be opened."""
