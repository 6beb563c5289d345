"""Fix mode's engine and stages, which decide when step values and epoch values are written."""
