"""Turns captured values into step values and epoch totals. Knows nothing of Lightning."""
