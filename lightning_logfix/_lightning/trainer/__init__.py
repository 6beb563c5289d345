"""Reads a Trainer's state, and corrects a few counts in its loops."""
