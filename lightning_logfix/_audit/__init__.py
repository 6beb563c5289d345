"""Gets events, and returns findings. It changes nothing in a run."""
