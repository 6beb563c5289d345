"""Watches a run and reports mistakes. Changes nothing."""
