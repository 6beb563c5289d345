"""Writes the reduced values to the loggers and to the Trainer's metric dicts."""
