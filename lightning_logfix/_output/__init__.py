"""Hands the numbers out: to the loggers and to the Trainer's dicts."""
