"""Follows a run's loops, and decides when logged values are reduced, written and saved. It never sees the Trainer."""
