"""The options that all four PMF models share: their likelihood, their priors and time."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.levels import rating_levels
from bayesmf.errors import DataError
from bayesmf.fit.record import Automatic
from bayesmf.inference import contest
from bayesmf.inference.optimize.estimate import Settings
from bayesmf.inference.plan import Plan
from bayesmf.inference.shortlist import shortlist
from bayesmf.model.context import context_effects, time_effects
from bayesmf.model.description import likelihoods
from bayesmf.model.layout import Layout
from bayesmf.model.noise import Noise, RowNoise
from bayesmf.model.priors.prior import Prior
from bayesmf.model.sizes import Priors
from bayesmf.model.spec import Spec
from bayesmf.presets import automatic
from bayesmf.presets.base import FactorModel
from bayesmf.runtime import options

BLUR = 0.15
"""The `Likelihood.blur` of a model with a noise level for each row, in steps between levels."""

FEATURE_SD = 0.2
"""What a column of features is expected to add to a row, as a share of the row's own sd."""

EFFECT_SD = 0.08
"""The sd expected of an effect of time or context, as a share of the ratings'."""

GROWTH = 1.25
"""An update chooses the likelihood again once there are so many times the ratings."""

MANY = 400_000
"""Of so many ratings the trials see a tenth at most, which makes them cheap and fallible."""


@dataclass(frozen=True, kw_only=True)
class BayesianModel(FactorModel):
    """A factor model whose likelihood and priors the user can choose."""

    likelihood: Literal["normal", "student", "censored", "ordinal", "lognormal", "auto"] = "normal"
    priors: Priors | None = None
    time: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("likelihood", self.likelihood, [*likelihoods(), "auto"])
        options.choice("time", self.time, (True, False))
        if self.priors is not None and not isinstance(self.priors, Priors):
            raise DataError(f"priors must be like bmf.Priors(noise_sd=0.5), not {self.priors!r}.")
        for size in ("user_sd", "item_sd"):
            if self._is_given(size) and not getattr(self, "biases", True):
                raise DataError(f"{size} is the size of biases, and this model has biases=False.")
        if self.likelihood == "lognormal" and not self._takes_logs:
            raise DataError("The lognormal likelihood needs link='identity'.")

    @property
    def _takes_logs(self) -> bool:
        """The logistic link would keep the logs within the scale of the ratings themselves."""
        return getattr(self, "link", "identity") == "identity"

    def _resolved(self, train: Ratings, how: Settings | Plan | None = None) -> tuple[Self, str]:
        if self.likelihood != "auto":
            return self, ""
        if isinstance(how, Settings):
            engine = contest.rough_fit(self._adapt, how)
        else:
            engine = contest.short_chain(how.progress if how else None)
        names, fact = shortlist(
            train, posterior=not isinstance(how, Settings), logs=self._takes_logs
        )
        forms = [form for name in names for form in self._forms(name)]
        return automatic.settled(self, train, forms, fact, engine)

    def _automatic(self, resolved: Self, train: Ratings, *, posterior: bool) -> Automatic | None:
        if self.likelihood != "auto":
            return None
        usual = shortlist(train, posterior=posterior, logs=self._takes_logs).likelihoods[0]
        upset = resolved != replace(self, **self._forms(usual)[0])
        # A win over the usual form on so small a part may be luck, so it must be won each time.
        return Automatic(
            repr(self), 0 if upset and len(train) >= MANY else int(GROWTH * len(train))
        )

    def _forms(self, likelihood: str) -> list[automatic.Form]:
        """Return the sets of options that ``"auto"`` tries with a likelihood, the usual first."""
        return [{"likelihood": likelihood}]

    def _is_given(self, size: str) -> bool:
        return getattr(self.priors, size, None) is not None

    def _layout(self, train: Ratings, link: str) -> Layout:
        sd = likelihoods()[self.likelihood].spread(train)
        return Layout(train, self.rank, link, self.priors or Priors(), float(sd))

    def _joined(self, layout: Layout, priors: list[Prior], *, row_noise: bool = False) -> Spec:
        """Return the spec with these priors, and with a noise level for each row if asked."""
        levels = rating_levels(layout.ratings)
        step = 0.1 * layout.sd if levels is None else float(np.diff(levels).min())
        likelihood = likelihoods()[self.likelihood].of(layout.ratings, BLUR * step * row_noise)
        noise = Noise(layout.noise(), tuple(map(RowNoise, layout.sides)) * row_noise)
        spec = Spec.of(layout, priors, noise, likelihood)
        for side in layout.sides:
            spec = spec.with_features(side, FEATURE_SD)
        effects = time_effects(layout.local) if self.time else []
        for effect in effects + context_effects(layout.local):
            spec = spec.with_effect(effect, EFFECT_SD * layout.sd)
        return spec
