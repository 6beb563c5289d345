"""Follows the training and evaluation loops, and gathers what this rank logs. Both modes use it."""
