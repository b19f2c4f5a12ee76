"""Runs and measures what the server asks for (`server/analysis/validation/`). It judges nothing."""
