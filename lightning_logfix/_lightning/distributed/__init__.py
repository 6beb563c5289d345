"""Works with several processes: collectives, signals and spawned workers."""
