"""Reads from the source of the user's hooks how a value was made. Nothing of the hooks is run."""
