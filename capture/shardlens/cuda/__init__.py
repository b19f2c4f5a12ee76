"""The GPU that is not there: devices, streams, autocast, attention and Triton."""
