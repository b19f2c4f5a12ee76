"""The worker: runs the user's script inside the user's interpreter and reports what it sees."""
