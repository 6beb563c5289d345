"""Receives `self.log` calls: checks each call site once, and copies the value of every call."""
