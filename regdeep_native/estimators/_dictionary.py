"""The deep dictionary networks as a scikit-learn classifier."""

from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor
from torch.nn import functional as F

from .. import dictionary
from .._utils.checks import choice, integer
from .._utils.rows import Rows
from ._saved import Versioned

_MOST_ATOMS = 1200
# The constant that joins each row, as a share of the rows' typical length.
_CONSTANT = 0.5


class DeepDictionaryClassifier(Versioned, ClassifierMixin, BaseEstimator):
    """A `dictionary.preset` network for any table of numbers, dense or sparse, and any labels.

    Features are centred and scaled. A dictionary layer sees only a row's direction, so each row
    also gains a constant, against which its length shows.

    Args:
        variant: "ddnn1", "ddnn2" or "ddnn3".
        random_state: A seed or a `RandomState`, for the first atoms and the noise.
        n_atoms: The atoms of the first layer. By default a quarter of the samples up to 1,200, and
            at least enough for two in each class in the last layer.
        depth: The number of layers.
        alpha: The first layer's penalty on its codes.
        max_iter: The rounds of training in each layer.
        scale: "range" divides each feature by its range. "common" keeps their relative sizes, which
            suits features in one unit.
        activation: "tanh", "softsign" or "identity".
        device: Where the network is trained and run.
        verbose: Whether to show progress bars.

    Attributes:
        network_: The `DeepDictionary`.
        classes_: The labels, sorted.

    Example:
        >>> from sklearn.datasets import load_wine
        >>> X, y = load_wine(return_X_y=True)
        >>> model = DeepDictionaryClassifier(random_state=0).fit(X[::2], y[::2])
        >>> model.score(X[1::2], y[1::2]) > 0.9
        True
    """

    def __init__(
        self,
        variant: str = "ddnn2",
        random_state: Any = None,
        *,
        n_atoms: int | None = None,
        depth: int = 3,
        alpha: float = 0.05,
        max_iter: int = 5,
        scale: str = "range",
        activation: str = "tanh",
        device: str = "cpu",
        verbose: bool = False,
    ) -> None:
        self.variant, self.random_state, self.n_atoms = variant, random_state, n_atoms
        self.depth, self.alpha, self.max_iter, self.scale = depth, alpha, max_iter, scale
        self.activation, self.device, self.verbose = activation, device, verbose

    def fit(self, X: Any, y: Any) -> "DeepDictionaryClassifier":
        """Train a new network.

        Args:
            X: (n_samples, n_features), dense or sparse.
            y: (n_samples,) labels of any type.

        Returns:
            The estimator itself.
        """
        choice("scale", self.scale, ("range", "common"))
        factor = 2 ** (integer("depth", self.depth, 1, 16) - 1)
        X, y = validate_data(self, X, y, accept_sparse="csr")
        check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        atoms = self.n_atoms
        if atoms is None:
            atoms = max(min(len(y) // 4, _MOST_ATOMS), 2 * factor * len(classes))
        least = factor * len(classes)
        integer("n_atoms", atoms, least, hint="The last layer needs an atom for each class.")
        network = dictionary.preset(
            self.variant,
            atoms,
            depth=self.depth,
            alpha=self.alpha,
            iterations=integer("max_iter", self.max_iter, 1),
            activation=self.activation,
        )
        centre, spread = self._measure(X)
        seed = check_random_state(self.random_state).randint(2**31)
        network.fit(
            self._rows(X, centre, spread),
            numbers,
            generator=torch.Generator().manual_seed(int(seed)),
            progress=bool(self.verbose),
        )
        self.classes_, self.centre_, self.spread_ = classes, centre, spread
        self.network_, self.n_iter_ = network, self.max_iter
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class. With two classes, the second's score less the first's.

        Args:
            X: (n_samples, n_features), dense or sparse.

        Returns:
            (n_samples, n_classes), or (n_samples,) with two classes.
        """
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row, (n_samples,).

        Args:
            X: (n_samples, n_features), dense or sparse.
        """
        best = self._scores(X).argmax(1)
        return self.classes_[best]

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "network_")
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        return self.network_(self._rows(X, self.centre_, self.spread_)).cpu().numpy()

    def _measure(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's mean, and divisors that give the rows a mean square length of 1."""
        moments, low, high = StandardScaler(), np.inf, -np.inf
        for chunk in Rows("X", X).chunks():
            values = chunk.double().numpy()
            moments.partial_fit(values)
            low, high = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))
        spread = np.where(high > low, high - low if self.scale == "range" else 1.0, np.inf)
        return moments.mean_, spread * (np.sqrt((moments.var_ / spread**2).sum()) or 1)

    def _rows(self, X: Any, centre: np.ndarray, spread: np.ndarray) -> Rows:
        mean, divisor = (torch.tensor(v, device=self.device) for v in (centre, spread))
        dtype = torch.float64 if X.dtype == np.float64 else torch.float32

        def prepared(chunk: Tensor) -> Tensor:
            return F.pad(((chunk.to(mean) - mean) / divisor).to(dtype), (0, 1), value=_CONSTANT)

        return Rows("X", X).through(prepared)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
