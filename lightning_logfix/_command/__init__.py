"""`lightning-logfix verify` and `rescore`. They run the user's script in another process, which `script/` is for."""
