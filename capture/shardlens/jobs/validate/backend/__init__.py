"""Makes programs of traces, and has the C++ backend execute and measure them."""
