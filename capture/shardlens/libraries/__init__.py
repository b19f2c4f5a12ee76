"""A file for each library that needs help to run on the simulated cluster."""
