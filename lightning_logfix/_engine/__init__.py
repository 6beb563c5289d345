"""Orders the work of a run. It is driven by loop events, and knows no Trainer."""
