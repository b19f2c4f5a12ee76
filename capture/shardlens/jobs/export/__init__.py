"""Exports the joint graph of the script's model, and writes it as a trace."""
