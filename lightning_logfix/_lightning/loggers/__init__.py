"""Writes to each kind of logger, and looks after the loggers' folders."""
