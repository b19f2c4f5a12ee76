"""Validation: captures every rank with real numbers and has the backend execute the graphs."""
