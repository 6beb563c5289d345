"""Connects LogFix to a Trainer, by turning its loops' events into calls on the engine. No lower layer knows one."""
