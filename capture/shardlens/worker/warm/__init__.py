"""What the worker does once, so that its runs need not: imports and sharding decisions."""
