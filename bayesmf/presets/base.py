"""The options that the four PMF models share: the likelihood, the priors' sizes, and time."""

from abc import abstractmethod
from dataclasses import dataclass, replace

from bayesmf.data import Ratings
from bayesmf.distributed.executor import side_of
from bayesmf.errors import DataError
from bayesmf.inference.selection import Form
from bayesmf.model.blocks import Block, Hyperprior, Side
from bayesmf.model.context import context_effects, time_effects
from bayesmf.model.likelihoods.base import NOISE_SHARE, Family, families
from bayesmf.model.likelihoods.location_scale import LocationScale
from bayesmf.model.likelihoods.own import Likelihood, Own
from bayesmf.model.model import Model
from bayesmf.model.priors.base import Prior
from bayesmf.presets import FactorModel
from bayesmf.runtime import options
from bayesmf.runtime.brief import Brief
from bayesmf.runtime.progress import double_precision

FEATURE_SD = 0.2
"""What a column of features is expected to add to a row, as a share of the row's own sd."""

EFFECT_SD = 0.08
"""The sd expected of an effect of time or context, as a share of the ratings'."""


_SIZES = ("noise_sd", "user_sd", "item_sd", "interaction_sd")


@dataclass(frozen=True, kw_only=True)
class Priors(Brief):
    """The sizes to expect of each part of a rating, in your rating units, for ``priors=``.

    Each is what `Fit.summary` reports under that name, and ``noise_sd`` is its ``sigma``. A size
    that you leave out follows the spread of the training ratings. `AdaptivePMF` and
    `HierarchicalPMF` learn every size, starting from these. `PMF` and `ConstrainedPMF` learn only
    the noise, and hold the others in proportion to it. ``repr(model.build(train))`` lists them all.

    Parameters
    ----------
    noise_sd : float, optional
        How far a rating strays from what the model expects.
    user_sd, item_sd : float, optional
        How much users differ in generosity, and items in quality: the sd of their main effects.
    interaction_sd : float, optional
        How much one user's taste for one item adds.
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
    """The blocks of a model of some ratings, with the sizes that a preset expects of them."""

    def __init__(self, preset: "BayesianModel", likelihood: Family) -> None:
        self.priors, self.likelihood, self.rank = preset.priors or Priors(), likelihood, preset.rank
        self.are_learned = bool(preset._adapt)
        self.sd, self.unit = likelihood.sd, likelihood.unit / likelihood.stretch

    def noise(self) -> Hyperprior:
        # This prior reaches far above its centre and little below. Fixed priors follow it.
        usual = 0.55 if self.are_learned else NOISE_SHARE
        size, strength = self.priors._held("noise_sd", usual * self.sd)
        is_seen = self.likelihood.ends and self.priors.noise_sd  # as censored ratings show it
        return Hyperprior("noise", size * (1 if is_seen else self.likelihood.stretch), strength)

    def factors(self, side: Side) -> Block:
        usual = 0.55 if self.are_learned else 0.2**0.5
        if self.are_learned and self.likelihood.support is not None:
            usual = 0.85  # levels predict better so, and their prior's sizes still cover the data
        size, strength = self.priors._held("interaction_sd", usual * self.sd)
        sd = ((size / self.unit) ** 2 / self.rank) ** 0.25
        if self.are_learned:  # many variances add up to their mean, which is above their median
            sd /= Hyperprior("", strength=strength).inflation ** 0.5
        return Block(Hyperprior(f"{side.name}_factors", sd, strength), side, self.rank, ("factor",))

    def bias(self, side: Side) -> Block:
        usual = 0.3 if self.are_learned else 0.4  # the factors add to a learned main effect
        size, strength = self.priors._held(f"{side.name}_sd", usual * self.sd)
        return Block(Hyperprior(f"{side.name}_bias", size / self.unit, strength), side)


@dataclass(frozen=True, kw_only=True)
class BayesianModel(FactorModel):
    """A factor model whose likelihood and priors the user can choose."""

    likelihood: str | Likelihood = "normal"
    priors: Priors | None = None
    time: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.likelihood, Likelihood):
            names = [*sorted(families()), "auto"]
            options.choice("likelihood, unless it is a bmf.Likelihood,", self.likelihood, names)
        options.choice("time", self.time, (True, False))
        if self.priors is not None and not isinstance(self.priors, Priors):
            raise DataError(f"priors must be like bmf.Priors(noise_sd=0.5), not {self.priors!r}.")
        for size in ("user_sd", "item_sd"):
            if self._is_given(size) and not getattr(self, "biases", True):
                raise DataError(f"{size} is the size of biases, and this model has biases=False.")
        # The logistic link would keep a lognormal's logs within the scale of the ratings.
        named = f"The likelihood {self.likelihood!r}"
        if self._link != "identity" and (self.likelihood == "lognormal" or not self._has_noise):
            raise DataError(f"{named} has a link of its own. Leave out link.")
        if not self._has_noise and (self._is_given("noise_sd") or getattr(self, "noise", None)):
            raise DataError(f"{named} has no noise to set. Leave out noise and noise_sd.")

    @abstractmethod
    def _priors(self, user: Side, sizes: Sizes) -> list[Prior]:
        """Return the priors of the factors, and of any biases."""

    @property
    def _link(self) -> str:
        return getattr(self, "link", "identity")

    @property
    def _has_noise(self) -> bool:
        if isinstance(self.likelihood, Likelihood):
            return False
        return self.likelihood == "auto" or issubclass(families()[self.likelihood], LocationScale)

    @property
    def _has_individual_noise(self) -> bool:
        return False

    @property
    def _is_conjugate(self) -> bool:
        return self._has_noise and self._link == "identity"

    def _likelihoods(self, *, conjugate: bool) -> set[str]:
        """Return those that ``"auto"`` may choose, given the other options."""
        noisy = {name for name, x in families().items() if issubclass(x, LocationScale)}
        if self._link != "identity":
            return noisy - {"lognormal"}
        needs_noise = conjugate or self._is_given("noise_sd") or getattr(self, "noise", None)
        return noisy if needs_noise else set(families())

    def _form(self, likelihood: str, noise: str) -> Form:
        """Return the options that ``"auto"`` sets, given what suits the ratings."""
        return {"likelihood": likelihood}

    def _is_given(self, size: str) -> bool:
        return getattr(self.priors, size, None) is not None

    def _family(self, train: Ratings) -> Family:
        with double_precision:
            if isinstance(self.likelihood, Likelihood):
                return Own.of(train, given=self.likelihood)
            family = families()[self.likelihood].of(train)
        if not isinstance(family, LocationScale):
            return family
        family = family.with_link(self._link, train)
        noise = Sizes(self, family).noise()
        return family.with_noise(noise, train, individual=self._has_individual_noise)

    def _model(self, train: Ratings) -> Model:
        user = side_of(train)
        family = replace(self._family(train), usual_weight=train._usual_weight)
        model = Model.of(user, family, self._priors(user, Sizes(self, family)))
        for side in model.sides:
            model = model.with_features(side, FEATURE_SD)
        effects = time_effects(train._local) if self.time else []
        for effect in effects + context_effects(train._local):
            model = model.with_effect(effect, EFFECT_SD * family.sd * family.stretch)
        return model
