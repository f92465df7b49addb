"""Finds the weight matrices of a model, and describes how to sample each kind of layer."""
