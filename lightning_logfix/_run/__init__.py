"""Drives the other parts through one `fit`, `validate` or `test`."""
