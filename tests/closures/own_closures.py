"""A user's closure, for `torch-cfd closures --module`."""

import torch


class Stencil(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular", bias=False)
        torch.nn.init.zeros_(self.convolution.weight)

    def forward(self, vorticity):
        return self.convolution(vorticity[:, None])[:, 0]
