"""Handles torchmetrics objects: which were logged, their state, and their results."""
