"""Routes a Trainer's `self.log` calls, loop events and callback hooks to a run."""
