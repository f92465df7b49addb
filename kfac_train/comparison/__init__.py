"""Comparing optimizers fairly: equal search, time-to-target, and the report."""
