"""How a score becomes a value on the rating scale."""

from dataclasses import dataclass
from typing import Any

from scipy.special import expit, logit

from bayesmf.model.parts import pt

LINKS = ("logistic", "identity")

_FAR_FROM_ZERO = 16
"""Beyond this many spans from zero, single precision blurs the differences between ratings."""


@dataclass(frozen=True)
class Link:
    """``location = low + span * unit(score)``, where `unit` is the identity or the logistic."""

    name: str = "identity"
    low: Any = 0.0
    span: Any = 1.0

    @property
    def is_linear(self) -> bool:
        return self.name == "identity"

    def unit(self, scores: Any) -> Any:
        if self.is_linear:
            return scores
        return pt.sigmoid(scores) if hasattr(scores, "owner") else expit(scores)

    def __call__(self, scores: Any) -> Any:
        value = self.unit(scores)
        if isinstance(self.low, float) and abs(self.low) > _FAR_FROM_ZERO * self.span:
            value = value.astype(float)
        location = self.span * value
        location += self.low
        return location

    def to_unit(self, locations: Any) -> Any:
        return (locations - self.low) / self.span

    def invert(self, location: float) -> float:
        return float(self.to_unit(location) if self.is_linear else logit(self.to_unit(location)))

    def slope(self, locations: Any) -> Any:
        """Return the derivative in the score, at the scores that give these locations."""
        if self.is_linear:
            return self.span
        return (locations - self.low) * (1 - self.to_unit(locations))
