"""One module for each arm. The registry finds its `ARM`."""
