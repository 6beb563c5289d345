"""Runs in the script's process: takes its Trainer over at the first `fit`, `validate` or `test`, and never returns."""
