"""Follows a run's events, and keeps what several rules need to know of them."""
