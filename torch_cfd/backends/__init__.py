"""The fast ways to run time steps: a compiled kernel on the CPU, and captured graphs on CUDA."""
