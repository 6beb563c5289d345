"""Lightning's logging faults as small programs with known answers, runnable with and without LogFix."""
