"""`lightning-logfix verify` and `rescore`. They run the user's script in another process: see `in_subprocess/`."""
