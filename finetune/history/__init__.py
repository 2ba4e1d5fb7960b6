"""What the known frames say: how they were sampled, their noise, the scales they hide, and whether the equation fits.

`recovery.recover` is the way in. It sweeps (`sweeps`) the solver through the `observations` on a ladder of grids
(`levels`), fits the first state (`variational`) and any `parameters`, and `checks` the equation against the misfit.
"""
