"""Hooks that gather the inputs and output gradients of layers during the backward pass."""
