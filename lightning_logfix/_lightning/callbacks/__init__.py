"""Times and watches the Trainer's other callbacks: checkpoints, early stopping and the progress bar."""
