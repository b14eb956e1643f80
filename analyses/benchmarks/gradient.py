"""Time PMF's log density and gradient against the same model written with ``U[i] * V[j]``."""

import statistics
import timeit
from collections.abc import Callable

import numpy as np
import pymc as pm
from splits import split

import bayesmf as bmf
from bayesmf.inference.objective import Objective


def gathered(fused: pm.Model) -> pm.Model:
    """Write PMF as a PyMC user would, on the data of the fused model."""
    data = {variable.name: variable.get_value() for variable in fused.data_vars}
    with pm.Model(coords={dim: fused.coords[dim] for dim in ("user", "item", "factor")}) as model:
        i, j, y = (
            pm.Data(name, data[name]) for name in ("user_index", "item_index", "rating_data")
        )
        tau = pm.Gamma("noise_precision", 2, 2 * data["noise_spread"] ** 2)

        def block(name: str, dims: tuple[str, ...]) -> object:
            ratio = pm.Data(f"{name}_ratio", data[f"{name}_penalty"] * data[f"{name}_count_scale"])
            return pm.Normal(
                name, 0, tau=tau * (ratio[:, None] if len(dims) == 2 else ratio), dims=dims
            )

        u, b = block("user_factors", ("user", "factor")), block("user_bias", ("user",))
        v, c = block("item_factors", ("item", "factor")), block("item_bias", ("item",))
        score = pm.Normal("offset", data["offset_mean"], data["offset_sd"]) + b[i] + c[j]
        mean = data["scale_low"] + data["scale_span"] * (score + (u[i] * v[j]).sum(1))
        pm.Normal("rating", mean, tau=tau, observed=y)
    return model


def compiled(model: pm.Model, point: dict[str, np.ndarray]) -> Callable[[], list[np.ndarray]]:
    moving = [rv for rv in model.free_RVs if rv.name != "noise_precision"]
    outputs = [model.logp(jacobian=False), model.dlogp(moving, jacobian=False)]
    function = model.compile_fn(outputs, inputs=model.value_vars)
    return lambda: function(point)


def measure(repeats: int = 9) -> dict[str, float]:
    """Return the median seconds of each way, timed in turn, having checked that they agree."""
    train, model = split("1M")[0], bmf.PMF(rank=30)
    fused, objective = model.build(train), Objective(model._model(train))
    objective.hold({"noise_precision": np.array(1.0)})
    vector = np.random.default_rng(0).normal(0, 0.1, len(objective.flatten({})))
    point = objective.unflatten(vector) | {"noise_precision_log__": np.array(0.0)}
    ways = {
        "plain PyMC": compiled(gathered(fused), point),
        "`build`, compiled by PyMC": compiled(fused, point),
        "as `fit` evaluates it": lambda: [-x for x in objective(vector)[:2]],
    }
    expected, *others = (way() for way in ways.values())
    for found in others:
        np.testing.assert_allclose(found[0], expected[0])
        np.testing.assert_allclose(found[1], expected[1], atol=1e-6)
    rounds = [[timeit.timeit(way, number=3) / 3 for way in ways.values()] for _ in range(repeats)]
    return dict(zip(ways, map(statistics.median, zip(*rounds, strict=True)), strict=True))


if __name__ == "__main__":
    seconds = measure()
    for name, each in seconds.items():
        print(f"{name:28}{each * 1e3:7.1f} ms{seconds['plain PyMC'] / each:6.1f} times")
