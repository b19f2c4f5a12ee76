"""Observes a simulated run and writes its trace."""
