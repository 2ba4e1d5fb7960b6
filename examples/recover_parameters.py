"""Recover the viscosity and the whole forcing field from a few observed frames."""

import torch

import torch_cfd as cfd

grid = cfd.Grid((32, 32))
times = [0.2, 0.4, 0.6]
initial = cfd.initial.mcwilliams(grid, key=0, peak=2)
true_source = -4 * torch.cos(4 * grid.coordinates()[1]).expand(grid.shape)
observed = cfd.solve(cfd.NavierStokes2D(grid, 0.05, forcing=true_source), initial, times, dt=0.02)

log_viscosity = torch.tensor(-5.0, dtype=torch.float64, requires_grad=True)
source = torch.zeros_like(initial, requires_grad=True)
optimizer = torch.optim.LBFGS([log_viscosity, source], max_iter=100, line_search_fn="strong_wolfe")


def closure() -> torch.Tensor:
    optimizer.zero_grad()
    flow = cfd.NavierStokes2D(grid, log_viscosity.exp(), forcing=source)
    loss = (cfd.solve(flow, initial, times, dt=0.02) - observed).square().sum()
    loss.backward()
    return loss


optimizer.step(closure)
viscosity = log_viscosity.exp().item()
source_error = cfd.diagnostics.relative_error(source, true_source).item()
print(f"viscosity {viscosity:.5f} (true 0.05), error of the forcing {source_error:.1e}")
