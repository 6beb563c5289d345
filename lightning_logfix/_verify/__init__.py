"""Runs a module on the same samples in other batches and on other ranks, and compares what it logs."""
