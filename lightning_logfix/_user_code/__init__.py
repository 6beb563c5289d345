"""Parses the user's source, to find a call and show or edit it. No logged value is inferred from the source."""
