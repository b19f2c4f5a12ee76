"""How the worker changes torch: the table of patches, the events, and torch's versions."""
