"""The types that all layers share: keys, values, options, events, findings and errors."""
