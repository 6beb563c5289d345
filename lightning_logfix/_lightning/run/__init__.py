"""Wires the parts of one `fit`, `validate` or `test`, in fix mode or in audit mode."""
