"""Every difference between the supported versions of torch."""
