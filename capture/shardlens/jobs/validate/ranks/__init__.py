"""The processes in which the script runs."""
