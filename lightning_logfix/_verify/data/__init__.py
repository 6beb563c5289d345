"""Draws samples from a dataloader, and batches them in other ways."""
