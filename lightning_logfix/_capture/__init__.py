"""Takes `self.log` calls: works out each call site once, and copies the value."""
