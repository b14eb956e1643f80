"""What a user expects of their ratings, before any is seen."""

from dataclasses import dataclass

from bayesmf.model.blocks import Block, Hyperprior, Side
from bayesmf.model.likelihoods.base import NOISE_SHARE, Family
from bayesmf.runtime import options

_SIZES = ("noise_sd", "user_sd", "item_sd", "interaction_sd")


@dataclass(frozen=True, kw_only=True)
class Priors:
    """The sizes to expect of each part of a rating, in your rating units, for ``priors=``.

    A size that you leave out follows the spread of the training ratings. `AdaptivePMF` and
    `HierarchicalPMF` learn every size, starting from these. `PMF` and `ConstrainedPMF` learn only
    the noise, and hold the others in proportion to it. ``repr(model.build(train))`` lists them all.

    Parameters
    ----------
    noise_sd : float, optional
        How far a rating strays from what the model expects. By default 0.8 of the ratings' sd.
    user_sd, item_sd : float, optional
        How much users differ in generosity, and items in quality: the sd of their biases.
    interaction_sd : float, optional
        How much one user's taste for one item adds: the sd of the factors' dot product.
    strength : float
        How firmly the sizes that you give are held, or all of them if you give none. Each unit
        counts for two ratings, users or items, so it takes hundreds to hold against much data.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> model = bmf.AdaptivePMF(rank=4, priors=bmf.Priors(noise_sd=0.3, strength=1e6))
    >>> round(float(model.fit(bmf.datasets.simulate()).summary().loc["sigma", "mean"]), 2)
    0.3
    """

    noise_sd: float | None = None
    user_sd: float | None = None
    item_sd: float | None = None
    interaction_sd: float | None = None
    strength: float = 1.0

    def __post_init__(self) -> None:
        options.number("strength", self.strength, 0, 1e9, ends=False)
        for name in _SIZES:
            if getattr(self, name) is not None:
                options.number(name, getattr(self, name), 1e-14, 1e14, ends=False)

    def _held(self, size: str, default: float) -> tuple[float, float]:
        """Return one of the sizes, and its strength."""
        given = {name: x for name in _SIZES if (x := getattr(self, name)) is not None}
        firm = size in given or not given
        return float(given.get(size, default)), float(self.strength) if firm else 1.0


class Sizes:
    """The blocks of a model of some ratings, with the sizes that ``priors`` expects of them."""

    def __init__(self, priors: Priors | None, likelihood: Family, rank: int) -> None:
        self.priors, self.likelihood, self.rank = priors or Priors(), likelihood, rank
        self.sd, self.unit = likelihood.sd, likelihood.unit

    def noise(self) -> Hyperprior:
        return Hyperprior("noise", *self.priors._held("noise_sd", NOISE_SHARE * self.sd))

    def factors(self, side: Side) -> Block:
        # By default the dot product is expected to have a fifth of the ratings' variance.
        size, strength = self.priors._held("interaction_sd", 0.2**0.5 * self.sd)
        sd = ((size / self.unit) ** 2 / self.rank) ** 0.25
        return Block(Hyperprior(f"{side.name}_factors", sd, strength), side, self.rank, ("factor",))

    def bias(self, side: Side) -> Block:
        size, strength = self.priors._held(f"{side.name}_sd", 0.4 * self.sd)
        return Block(Hyperprior(f"{side.name}_bias", size / self.unit, strength), side)
