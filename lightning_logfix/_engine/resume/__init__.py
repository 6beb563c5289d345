"""Saves a training epoch's totals in a checkpoint, and goes on from them."""
