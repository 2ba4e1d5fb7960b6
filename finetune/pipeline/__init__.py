"""The `spectral-refiner` command: generate, train, refine, compare and draw."""
