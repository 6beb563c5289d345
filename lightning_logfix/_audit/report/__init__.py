"""Collects the findings, and shows them in the terminal, in the loggers and as JSON."""
