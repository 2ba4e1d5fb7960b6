"""Runs in the peers' environment. It reads one JSON request per line, and answers with one.

Each peer gets its best documented setting: the state stays in Fourier space, the whole loop is
jitted, and its dealiasing mask is set to our retained modes.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from flow_peers import Case, Run, dedalus_run, pyqg_run, retained


def jitted(case: Case, step: Callable[[Any], Any], initial: np.ndarray) -> Run:
    """The compiled loop of a JAX peer's `step` in Fourier space, or its gradient, over the batch `initial`."""
    import jax
    import jax.numpy as jnp

    axes = tuple(range(-len(case["shape"]), 0))
    step = jax.checkpoint(lambda state, plain=step: plain(state)) if "checkpoint" in case["variant"] else step

    def one(field: Any) -> Any:
        spectrum, _ = jax.lax.scan(
            lambda state, _: (step(state), None), jnp.fft.rfftn(field, axes=axes), length=case["steps"]
        )
        return jnp.fft.irfftn(spectrum, case["shape"], axes)

    work = jax.grad(lambda field: jnp.square(one(field)).sum()) if case["gradient"] else one
    batched = jax.jit((lambda fields: jax.lax.map(work, fields)) if "map" in case["variant"] else jax.vmap(work))
    fields = jnp.asarray(initial)

    def run() -> Any:
        result = fields
        for _ in range(case.get("calls", 1)):
            result = batched(result)
        return result.block_until_ready()

    return run


def with_eddy_viscosity(case: Case, advection: Callable[[Any], Any], derivatives: Any) -> Callable[[Any], Any]:
    """`advection` of a vorticity's spectrum plus Smagorinsky's or Leith's term, in two more transforms each way."""
    import jax.numpy as jnp

    dx, dy = derivatives
    model = case["eddy_viscosity"]
    laplacian = (dx * dx + dy * dy).real
    stream = jnp.where(laplacian == 0, 0, -1 / laplacian)
    # The strain's two components are 2 ∂x∂y ψ and (∂y² − ∂x²) ψ, and |S| is their Euclidean norm.
    stretch = jnp.stack([2 * dx * dy, dy * dy - dx * dx]).real
    gradient, divergence = (stretch * stream, -stretch) if model["name"] == "Smagorinsky" else (derivatives,) * 2
    divergence = model["scale"] * divergence * retained(case)

    def term(state: Any) -> Any:
        components = jnp.fft.irfft2(gradient * state, case["shape"])
        fluxes = jnp.fft.rfft2(jnp.sqrt(jnp.square(components).sum(0)) * components)
        return advection(state) + (divergence * fluxes).sum(0)

    return term


def exponax_run(case: Case, initial: np.ndarray, source: np.ndarray) -> Run:
    """The case in exponax, whose advection has the opposite sign by default."""
    import exponax
    import jax.numpy as jnp

    n = case["shape"][0]
    ndim = len(case["shape"])
    options = {
        "order": {"etdrk4": 4, "euler-cn": 1}[case["stepper"]],
        "dealiasing_fraction": (case["max_modes"][0] + 1.5) / (n // 2),
    }
    arguments = (ndim, case["length"][0], n, case["dt"])
    viscosity = case.get("viscosity")
    parameters = case.get("parameters")
    forcing = jnp.fft.rfftn(source)

    class Forced(exponax.stepper.NavierStokesVorticity):
        def _build_nonlinear_fun(self, derivative_operator: Any) -> Any:
            advection = super()._build_nonlinear_fun(derivative_operator)
            if case.get("eddy_viscosity"):
                return with_eddy_viscosity(case, advection, derivative_operator)
            return (lambda state: advection(state) + forcing) if source.any() else advection

    stepper = {
        "navier-stokes-2d": lambda: Forced(
            *arguments, diffusivity=viscosity, drag=-case["drag"], vorticity_convection_scale=-1, **options
        ),
        "navier-stokes-3d": lambda: exponax.stepper.NavierStokesVelocity(*arguments, diffusivity=viscosity, **options),
        "burgers": lambda: exponax.stepper.Burgers(
            *arguments, diffusivity=viscosity, conservative=True, single_channel=True, **options
        ),
        "kuramoto-sivashinsky": lambda: exponax.stepper.KuramotoSivashinskyConservative(
            *arguments, single_channel=True, **options
        ),
        "korteweg-de-vries": lambda: exponax.stepper.KortewegDeVries(
            *arguments,
            convection_scale=parameters["advection"],
            dispersivity=parameters["dispersion"],
            hyper_diffusivity=0.0,
            conservative=True,
            single_channel=True,
            **options,
        ),
        "gray-scott": lambda: exponax.stepper.reaction.GrayScott(
            *arguments,
            diffusivity_1=parameters["diffusivities"][0],
            diffusivity_2=parameters["diffusivities"][1],
            feed_rate=parameters["feed"],
            kill_rate=parameters["kill"],
            **options,
        ),
    }[case["equation"]]()
    return jitted(case, stepper.step_fourier, initial.reshape(len(initial), -1, *case["shape"]))


def jax_cfd_run(case: Case, initial: np.ndarray, source: np.ndarray) -> Run:
    """The case in jax-cfd's spectral solver."""
    import jax.numpy as jnp
    from jax_cfd import spectral
    from jax_cfd.base import grids

    forcing = jnp.fft.rfftn(source)

    class Forced(spectral.equations.NavierStokes2D):
        def explicit_terms(self, state: Any) -> Any:
            return super().explicit_terms(state) + forcing if source.any() else super().explicit_terms(state)

    equation = Forced(
        case["viscosity"], grids.Grid(case["shape"], domain=[(0, side) for side in case["length"]]), case["drag"]
    )
    equation.filter_ = jnp.asarray(retained(case), initial.dtype)
    schemes = spectral.time_stepping
    scheme = {
        "rk2-cn": schemes.crank_nicolson_rk2,
        "rk4-cn": schemes.crank_nicolson_rk4,
        "euler-cn": schemes.backward_forward_euler,
    }
    return jitted(case, scheme[case["stepper"]](equation, case["dt"]), initial)


def torch_cfd_run(case: Case, initial: np.ndarray, source: np.ndarray) -> Run:
    """The case in the spectral solver of Cao's torch-cfd, which shares our package's name."""
    import torch

    from torch_cfd import grids, spectral  # type: ignore[attr-defined]

    fields = torch.from_numpy(initial).to(case["device"])
    torch.set_default_dtype(fields.dtype)
    forcing = torch.fft.rfft2(torch.from_numpy(source).to(fields))
    forced = source.any()

    class Forced(spectral.NavierStokes2DSpectral):
        def explicit_terms(self, state: Any, t: float = 0.0) -> Any:
            return super().explicit_terms(state, t) + forcing if forced else super().explicit_terms(state, t)

    grid = grids.Grid(tuple(case["shape"]), domain=tuple((0, side) for side in case["length"]))
    equation = Forced(
        case["viscosity"],
        grid,
        case["drag"],
        step_fn=spectral.IMEXStepper({"rk2-cn": 2, "euler-cn": 1.5}[case["stepper"]]),
    )
    equation.filter = torch.from_numpy(retained(case)).to(fields.dtype)
    equation.to(fields.device)

    def one(batch: Any) -> Any:
        batch = batch.detach().requires_grad_(case["gradient"])
        with torch.set_grad_enabled(case["gradient"]):
            result = torch.fft.irfft2(equation(torch.fft.rfft2(batch), case["dt"], case["steps"])[0], case["shape"])
        return torch.autograd.grad(result.square().sum(), batch)[0] if case["gradient"] else result

    batches = fields.split(1 if "map" in case["variant"] else len(fields))
    return lambda: torch.cat([one(batch) for batch in batches]).cpu()


def neuraloperator_run(case: Case, initial: np.ndarray, source: np.ndarray) -> Run:
    """A 3-D FNO on (time, x, y). It returns its number of real parameters."""
    import torch
    from neuralop.models import FNO

    torch.set_default_dtype(torch.float32)
    model = FNO(tuple(case["n_modes"]), 1, 1, case["width"], case["layers"]).to(case["device"])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    fields = torch.from_numpy(initial).to(case["device"])[:, None]
    count = sum(weight.numel() * (2 if weight.is_complex() else 1) for weight in model.parameters())

    def run() -> int:
        with torch.set_grad_enabled(case["gradient"]):
            loss = (model(fields) - fields).square().mean()
        if case["gradient"]:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
        return count

    return run


PEERS = {
    "exponax": exponax_run,
    "jax-cfd": jax_cfd_run,
    "torch-cfd": torch_cfd_run,
    "neuraloperator": neuraloperator_run,
    "pyqg": pyqg_run,
    "dedalus": dedalus_run,
}
JAX_PEERS = ("exponax", "jax-cfd")


def configure_jax(case: Case, initial: np.ndarray) -> None:
    """Select the precision of `initial` and the device of `case`."""
    import jax

    jax.config.update("jax_enable_x64", bool(initial.dtype == np.float64))
    jax.config.update("jax_default_device", jax.devices(case["device"])[0])


def serve() -> None:
    """Answer each request with the seconds that its run took. One with a "case" also builds the run."""
    runs: dict[str, Run] = {}
    answers = sys.stdout
    sys.stdout = sys.stderr  # what the peers print must stay out of the answers
    for line in sys.stdin:
        request = json.loads(line)
        if "clear" in request:
            runs.clear()
            if "jax" in sys.modules:
                sys.modules["jax"].clear_caches()
            continue
        if "case" in request:
            case = request["case"]
            arrays = np.load(request["arrays"])
            if case["peer"] in JAX_PEERS:
                configure_jax(case, arrays["initial"])
            runs[request["name"]] = PEERS[case["peer"]](case, arrays["initial"], arrays["source"])
        start = time.perf_counter()
        result = runs[request["name"]]()
        seconds = time.perf_counter() - start
        if "case" in request:
            np.save(request["result"], np.asarray(result))
        print(json.dumps(seconds), file=answers, flush=True)


if __name__ == "__main__":
    serve()
