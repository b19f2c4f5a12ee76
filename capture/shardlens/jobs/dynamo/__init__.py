"""Observes what Dynamo makes of a script."""
