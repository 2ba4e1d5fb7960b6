"""The Binned Spectral Power paper's comparisons of losses."""
