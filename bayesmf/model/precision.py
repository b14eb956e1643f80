"""The conjugate prior of a precision, which the noise and the learned spreads share."""

from dataclasses import dataclass, replace
from typing import Any, Self

from scipy.special import gammainc, gammaincinv, ndtr, ndtri

from bayesmf.model.backend import pm
from bayesmf.model.part import Data, Symbols


@dataclass(frozen=True)
class PrecisionPrior:
    """``precision ~ Gamma(1 + strength, (1 + strength) * sd**2)``, whose mean is ``sd**-2``."""

    name: str
    sd: float
    strength: float = 1.0

    def data(self) -> Data:
        return {f"{self.name}_spread": ((), self.sd), f"{self.name}_strength": ((), self.strength)}

    def with_data(self, data: Symbols) -> Self:
        """Return the prior that the model has after ``pm.set_data``."""
        sd, strength = (data[name] for name in self.data())
        return replace(self, sd=sd, strength=strength)

    def declare(self, model: Symbols, dims: tuple[str, ...] = ()) -> Any:
        return pm.Gamma(f"{self.name}_precision", *self.with_data(model).given(), dims=dims or None)

    def given(self, count: Any = 0, squares: Any = 0) -> tuple[Any, Any]:
        """Return the Gamma's shape and rate after so many deviations, with this sum of squares."""
        shape = 1 + self.strength
        return shape + count / 2, shape * self.sd**2 + squares / 2

    def mode(self, count: Any, squares: Any) -> Any:
        shape, rate = self.given(count, squares)
        return (shape - 1) / rate

    def draw(self, count: Any, squares: Any, rng: Any) -> Any:
        shape, rate = self.given(count, squares)
        return rng.gamma(shape, 1 / rate)

    def reflect(self, old: Any, count: Any, squares: Any, rng: Any, overshoot: float) -> Any:
        """Like `draw`, over-relaxed from the ``old`` value on the scale of normal quantiles."""
        shape, rate = self.given(count, squares)
        score = ndtri(gammainc(shape, rate * old)).clip(-6, 6)
        score = (1 - overshoot**2) ** 0.5 * rng.standard_normal() - overshoot * score
        return gammaincinv(shape, ndtr(score)) / rate
