"""Corpora, preference pairs and tokenizers."""
