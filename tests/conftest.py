import pytest
from helpers import TINY_MODEL
from hypothesis import settings

import data_gen.cli
import finetune.cli
import fno
import fno.cli
import torch_cfd.cli
from data_gen import generate

settings.register_profile("seeded", derandomize=True, max_examples=15, deadline=None, database=None)
settings.load_profile("seeded")

COMMANDS = {
    "torch-cfd": torch_cfd.cli.main,
    "data-gen": data_gen.cli.main,
    "fno": fno.cli.main,
    "finetune": finetune.cli.main,
    "spectral-refiner": finetune.cli.pipeline_main,
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder, check its exit status, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, status=0):
        name, *arguments = line.split()
        try:
            result = COMMANDS[name]([*arguments, *map(str, more)])
        except SystemExit as stop:
            result = stop.code
        printed = capsys.readouterr()
        assert result == status, printed.out + printed.err
        return printed.out + printed.err

    return run


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Twenty short forced trajectories that satisfy their equation on the stored grid."""
    path = tmp_path_factory.mktemp("data") / "forced.h5"
    settings = {"resolution": 32, "grid": 32, "warmup": 10, "frames": 12, "dtype": "float64", "tolerance": 1e-8}
    return generate("forced-turbulence", 20, path, **settings)


@pytest.fixture(scope="session")
def model_folder(dataset):
    fno.train(dataset, dataset.parent / "model", epochs=8, **TINY_MODEL)
    return dataset.parent / "model"
