"""The rules that turn momentum into a direction. Each has a file of its own."""
