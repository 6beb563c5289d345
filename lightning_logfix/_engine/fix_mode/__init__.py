"""Decides when step values and epoch values go out, in fix mode."""
