"""Hands the numbers out: to the Trainer's dicts, the loggers and the history."""
