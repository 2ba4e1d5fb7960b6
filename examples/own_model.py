"""Train neuraloperator's FNO with our loop, evaluate it, refine a forecast and print its error estimate.

It needs `pip install neuraloperator`.
"""

from neuralop.models import FNO

import data_gen
import finetune
import fno
from torch_cfd.storage import Dataset

data = data_gen.generate(
    "forced-turbulence", 24, "runs/own-model/data.h5", resolution=32, grid=32, warmup=5, frames=12, dtype="float64"
)

# The FNO takes the frames as its channels: (batch, 4, x, y) to (batch, 4, x, y).
model = FNO(n_modes=(12, 12), in_channels=4, out_channels=4, hidden_channels=16, n_layers=2)
result = fno.train(data, "runs/own-model/model", model=model, in_steps=4, out_steps=4, epochs=8)

scores = fno.evaluate(result.model, data)
print(f"error on unseen trajectories: {scores['error']:.1e}")

with Dataset(data) as dataset:
    held_out = dataset.samples - 1
    history = dataset.read(held_out, 0, 4)
    flow = dataset.equation(held_out)
    t0 = dataset.times[3]
(refined,) = finetune.refine(result.model, history[None], flow, t0=t0)

report = refined.report
print(f"estimated error: {report.estimate_before[-1]:.1e} from the network, {report.estimate_after[-1]:.1e} refined")
