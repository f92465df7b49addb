"""Who owns a stack, and how values travel between ranks."""
