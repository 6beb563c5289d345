"""Merges a stage's values over the ranks, and hands them to the Trainer's dicts and the loggers."""
