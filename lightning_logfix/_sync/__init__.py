"""Merges values over the ranks. Every collective starts in `exchange`."""
