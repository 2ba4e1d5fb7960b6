"""Side-by-side timings, memory, convergence studies and fault injection. See docs/speed.md."""
