"""Equations of the form ∂t u = L u + N(u) + f. They know nothing of steppers."""
