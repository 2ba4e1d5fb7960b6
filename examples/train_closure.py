"""Train a small network, through the solver, to supply what a coarse grid leaves out."""

import torch
from torch import nn

import torch_cfd as cfd

fine = cfd.Grid((96, 96))
coarse = cfd.Grid((24, 24))
times = [0.1, 0.2, 0.3]
initial = torch.stack([cfd.initial.mcwilliams(fine, key, peak=3) for key in range(8)]).float()
resolved = cfd.solve(cfd.NavierStokes2D(fine, 5e-3), initial, [2.0, *(2 + t for t in times)], tolerance=1e-4)
training, test = coarse.resample(resolved).split([6, 2])


class Closure(nn.Module):
    """Maps vorticity (batch, nx, ny) to a vorticity source."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(1, 1, 5, padding=2, padding_mode="circular", bias=False)
        nn.init.zeros_(self.convolution.weight)

    def forward(self, vorticity: torch.Tensor) -> torch.Tensor:
        return self.convolution(vorticity[:, None])[:, 0]


closure = Closure()
flow = cfd.NavierStokes2D(coarse, 5e-3, forcing=closure)


def error(frames: torch.Tensor) -> torch.Tensor:
    return cfd.diagnostics.relative_error(cfd.solve(flow, frames[:, 0], times, dt=0.05), frames[:, 1:]).mean()


before = error(test).item()
optimizer = torch.optim.Adam(closure.parameters(), lr=0.005)
for _ in range(40):
    optimizer.zero_grad()
    error(training).backward()
    optimizer.step()
after = error(test).item()
print(f"error on unseen flows: {before:.4f} without the closure, {after:.4f} with it")
