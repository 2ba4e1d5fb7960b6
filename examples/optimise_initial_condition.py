"""Find the initial vorticity that evolves into a given field."""

import torch

import torch_cfd as cfd

grid = cfd.Grid((32, 32))
flow = cfd.NavierStokes2D(grid, viscosity=0.02)
x, y = grid.coordinates()
target = torch.sin(x) * torch.sin(y) + 0.5 * torch.cos(2 * x + y)

initial = torch.zeros_like(target, requires_grad=True)
optimizer = torch.optim.LBFGS([initial], max_iter=60, line_search_fn="strong_wolfe")


def closure() -> torch.Tensor:
    optimizer.zero_grad()
    loss = (cfd.solve(flow, initial, [1.0], dt=0.05)[0] - target).square().sum()
    loss.backward()
    return loss


optimizer.step(closure)
miss = cfd.diagnostics.relative_error(cfd.solve(flow, initial, [1.0])[0], target).item()
print(f"the optimised flow misses its target by {miss:.1e}")
