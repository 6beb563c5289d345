"""The only layer that knows a Trainer. It turns loop events into calls on the engine."""
