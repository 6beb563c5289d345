"""Agreement between ranks. Every collective of LogFix's is in `ranks`."""
