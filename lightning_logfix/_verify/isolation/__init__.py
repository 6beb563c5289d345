"""Keeps the trial runs from changing the module, the process or any file."""
