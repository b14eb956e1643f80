"""Weighted ridge regression, with a penalty for each group of columns."""

import numpy as np
from scipy.linalg import inv
from scipy.optimize import minimize
from scipy.sparse import csr_array

_STEPS = 12


class Ridge:
    """Minimises ``sum_j weights[j] |y_j - design[j] B|^2 + sum_k penalty[group[k]] |B_k|^2``.

    The first group is barely penalised. The others' penalties are those with the least weighted
    leave-one-out error on ``examples``, which have a row for each of the design's.
    """

    def __init__(
        self, design: csr_array, group: np.ndarray, weights: np.ndarray, examples: np.ndarray
    ) -> None:
        self._design, self._group = design.astype(np.float32), group
        self._weights = (weights / weights.mean()).astype(np.float32)
        self._weighted = csr_array(self._design.T * self._weights)
        self._gram = (self._weighted @ self._design).toarray()
        logs = np.full(group.max(), np.log(30.0))
        if len(logs) and (size := examples.std()):
            options = {"maxfun": _STEPS, "ftol": 1e-4}
            bounds = [(-1, 14)] * len(logs)
            arguments = ((examples / size).astype(np.float32),)
            logs = minimize(self._loss, logs, arguments, jac=True, bounds=bounds, options=options).x
        self._penalise(logs)

    def solve(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``B``, and each row's error when it is left out of the regression."""
        coefficients = self._inverse @ (self._weighted @ targets)
        return coefficients, (targets - self._design @ coefficients) / self._free[:, None]

    def _penalise(self, logs: np.ndarray) -> None:
        self._penalty = np.r_[1e-6, np.exp(logs)][self._group]
        gram = self._gram + np.diag(self._penalty.astype(np.float32))
        self._inverse = np.ascontiguousarray(inv(gram, assume_a="pos"))
        self._solved = self._design @ self._inverse
        leverage = self._weights * self._design.multiply(self._solved).sum(1)
        self._free = np.maximum(1 - leverage, 1e-3)

    def _loss(self, logs: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the leave-one-out error, and its gradient in the log penalties."""
        self._penalise(logs)
        coefficients, errors = self.solve(targets)
        pull = errors * (self._weights / self._free)[:, None]
        by_fit = np.vecdot(self._solved.T @ pull, coefficients)
        by_leverage = (self._weights * np.vecdot(pull, errors)) @ self._solved**2
        gradient = np.bincount(self._group, 2 * self._penalty * (by_fit - by_leverage))[1:]
        # In units that make L-BFGS's first step about one in the log penalties.
        unit = 100 / targets.size
        return unit * float(self._weights @ np.vecdot(errors, errors)), unit * gradient
