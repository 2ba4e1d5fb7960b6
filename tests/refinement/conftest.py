import numpy as np
import pytest
from helpers import forced_flow

import torch_cfd as cfd


@pytest.fixture(scope="session")
def forced():
    """Forced turbulence: the equation, 21 true frames, and their times."""
    flow, times = forced_flow(), 15 + 0.2 * np.arange(21)
    return flow, cfd.solve(flow, cfd.initial.gaussian_random_field(flow.grid, 0), times, 0.005), times
