"""Saves a training epoch's totals in a checkpoint, and continues from them on a resume."""
