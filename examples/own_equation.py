"""An equation with coupled fields and a cubic term: write a dataset, train on it, and refine a forecast."""

from dataclasses import dataclass

import data_gen
import finetune
import fno
import torch_cfd as cfd
from torch_cfd.storage import Dataset


@dataclass(eq=False)
class FitzHughNagumo(cfd.Equation):
    """∂t u = D Δu + u − u³ − v, and ∂t v = D Δv + ε (u − v)."""

    grid: cfd.Grid
    diffusivity: float = 0.05
    recovery: float = 0.3

    unknowns = (cfd.Variable("u"), cfd.Variable("v"))

    def linear(self):
        diffusion = -self.coefficient(self.diffusivity, "diffusivity") * self.grid.wavenumber_squared()
        recovery = self.coefficient(self.recovery, "recovery")
        return cfd.Coupled([[diffusion + 1, -1], [recovery, diffusion - recovery]])

    def polynomial(self):
        # The one factor is field 0, and its cube is taken from ∂t of the first field.
        return cfd.PolynomialTerm.of(self.grid, factors=[{0: 1}], products=lambda u: [u**3], tendencies=[{0: -1}, {}])


def initial(grid, key):
    return cfd.initial.log_normal(grid, key, peak=1.5, speed=1.0, fields=2)


flow = FitzHughNagumo(cfd.Grid((32, 32)))
data = data_gen.generate(flow, 24, "runs/own-equation/data.h5", initial=initial, frames=10, spacing=0.2)

result = fno.train(data, "runs/own-equation/model", in_steps=3, out_steps=4, width=8, modes=6, epochs=4)

with Dataset(data) as dataset:
    frames = dataset.read(dataset.samples - 1)  # a held-out trajectory: (time, field, x, y)
    t0 = dataset.times[2]
(refined,) = finetune.refine(result.model, frames[None, :3], flow, t0=t0)

before = cfd.diagnostics.relative_error(refined.prediction[-1], frames[6], 3).item()
after = cfd.diagnostics.relative_error(refined.trajectory[-1], frames[6], 3).item()
print(f"error at the last frame: {before:.1e} from the network, {after:.1e} refined")
