"""The audit: watches a run's events for logging mistakes, and reports them as findings. It changes nothing in a run."""
