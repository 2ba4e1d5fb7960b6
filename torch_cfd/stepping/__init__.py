"""Time stepping: `solve`, the schemes, and the choice of steps."""
