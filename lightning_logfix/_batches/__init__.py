"""Looks into a batch: its parts, its number of samples and its masks."""
