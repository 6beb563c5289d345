"""Small helpers around torch that know nothing of the rest of LogFix."""
