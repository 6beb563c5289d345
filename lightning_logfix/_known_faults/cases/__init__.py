"""One small program for each known fault of stock Lightning, with its right answer."""
