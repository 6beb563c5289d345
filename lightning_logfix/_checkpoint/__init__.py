"""What a checkpoint holds, how it is stored, and what a resume does with it."""
