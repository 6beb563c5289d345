"""Counts each evaluation sample once, although `DistributedSampler` repeats some."""
