"""Starts the user's code as its launcher would, instruments it, and leaves its loops."""
