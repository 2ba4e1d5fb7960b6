"""Each command on a real GPU, against the same command on the CPU."""

import numpy as np
import pytest
import torch
from helpers import error, needs_cuda, noise
from torch.export.passes import move_to_device_pass

import fno
from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage import Dataset

pytestmark = [needs_cuda, pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")]

MODELS = {
    "carrying": "--carry --out-steps 2",
    "direct": "--no-carry --out-steps 2 --in-steps 4 --width 6 --modes 4 --loss h1+bsp",
    "residual": "--no-carry --out-steps 2 --in-steps 4 --width 6 --modes 4 --loss l2+residual",
    "fno3d": "--model fno3d --out-steps 2 --in-steps 4 --width 6 --modes 4",
    "dcnn": "--model dcnn --width 8 --rollout 3 --loss mse+fft+relative-sobolev+mmd",
    "unet": "--model unet --precision bfloat16 --loss mse+bsp",
    "cvit": "--model cvit",
    "lstm": "--model lstm",
    "mp-node": "--model mp-node --width 4",
}


def frames_of(path):
    with Dataset(path) as data:
        return torch.stack([data.read(row) for row in range(data.samples)])


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_gives_the_same_data(run, preset):
    settings = PRESETS[preset].settings
    points = {1: 64, 2: 48, 3: 16}[settings.ndim]
    sizes = "" if preset in ("cylinder", "airfoil") else f"--grid {points} --resolution {points}"
    line = f"data-gen {preset} --samples 2 --warmup 0 --frames 3 --spacing {settings.spacing / 4} {sizes}"
    for device in ("cpu", "cuda"):
        run(f"{line} --device {device} --out {device}.h5")
    assert error(frames_of("cuda.h5"), frames_of("cpu.h5")) < 1e-4


def test_a_simulation_is_extended(run):
    line = "torch-cfd simulate kolmogorov --grid 48 --resolution 48 --warmup 0"
    run(f"{line} --frames 4 --device cpu --out cpu.h5")
    run(f"{line} --frames 2 --device cuda --out cuda.h5")
    run(f"{line} --frames 4 --device cuda --out cuda.h5 --extend")
    assert error(frames_of("cuda.h5"), frames_of("cpu.h5")) < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_resumes_and_moves_between_devices(run, dataset, name):
    line = f"fno train {dataset} {MODELS[name]} --epochs 2 --windows 1 --device cuda"
    run(f"{line} --stop-after 1")
    run(line)
    run(f"fno evaluate {dataset} --device cuda --no-baseline")
    run(f"fno evaluate {dataset} --device cuda --rollout 5")
    history = frames_of(dataset)[:2, :10].float()
    on_gpu = history.cuda().requires_grad_()
    forecast = fno.load("runs/model", "cuda")(on_gpu)
    assert error(forecast.cpu(), fno.load("runs/model")(history)) < 1e-3
    assert torch.autograd.grad(forecast.square().sum(), on_gpu)[0].abs().sum() > 0


def test_an_exported_model_moves_to_the_gpu(run, model_folder):
    run("fno export --out model.pt2 --model", model_folder)
    program = move_to_device_pass(torch.export.load("model.pt2"), "cuda")
    history = noise(2, 4, 32, 32).float()
    assert error(program.module()(history.cuda()).cpu(), fno.load(model_folder)(history)) < 1e-4


def test_the_solver_is_the_baseline(run, dataset, model_folder):
    assert "solver" in run(f"fno evaluate {dataset} --device cuda --model", model_folder)


@pytest.mark.parametrize("noise_level", [0, 0.02])
def test_exact_and_noisy_frames_are_refined(run, dataset, model_folder, noise_level):
    frames = frames_of(dataset)[-1:]
    np.save("frames.npy", frames + noise_level * frames.std() * noise(*frames.shape))
    run("data-gen import frames.npy --preset forced-turbulence --out frames.h5")
    for device in ("cpu", "cuda"):
        run(f"finetune --data frames.h5 --device {device} --out {device}.h5 --model", model_folder)
    assert error(frames_of("cuda.h5"), frames_of("cpu.h5")) < 1e-5 + noise_level / 2


def test_closures_are_compared(run):
    run("data-gen kolmogorov --samples 3 --grid 48 --resolution 16 --warmup 1 --frames 6 --device cuda")
    printed = run("torch-cfd closures --frames 2 --long-frames 10 --test-windows 2 --updates 3 --device cuda")
    assert "smagorinsky" in printed.lower()
