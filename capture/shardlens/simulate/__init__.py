"""Makes an unmodified GPU training script run as one rank of a cluster that is not there."""
