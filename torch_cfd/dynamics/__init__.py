"""What is integrated along a flow: tracers, and the perturbations that give its Lyapunov exponents."""
