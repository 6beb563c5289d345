"""Runs the module on given batches under throwaway Trainers, and records what it logs."""
