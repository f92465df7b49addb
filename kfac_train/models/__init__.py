"""The models that the recipes train."""
