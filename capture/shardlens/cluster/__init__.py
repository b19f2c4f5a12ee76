"""Process groups, their collectives, and the place where the ranks meet."""
