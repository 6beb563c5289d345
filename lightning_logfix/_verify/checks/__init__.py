"""Compares the trial runs, judges each key, and finds a fix that works."""
