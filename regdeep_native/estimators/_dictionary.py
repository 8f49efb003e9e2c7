"""The deep dictionary networks as a scikit-learn classifier."""

from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor
from torch.nn import functional as F

from .. import dictionary
from .._data.rows import Rows
from .._state.stored import Versioned
from .._utils.checks import choice, integer, math_dtype
from .._utils.devices import refuse_mps
from ._fitting import for_sklearn, stepwise
from ._search import MOST_SEEN, PRESETS, SCALES, Search, Setting, calibrate

_MOST_ATOMS = 1200
# The constant that joins each row, as a share of the rows' typical length.
_CONSTANT = 0.5
# For "auto": the elastic net's penalty, and the share of alpha above the first layer.
_SMOOTHNESS, _DEEPER = 0.05, 0.15
# The rounds of training that a preset gets in the search.
_TRIAL_ROUNDS = 1


class _Table(NamedTuple):
    """Samples, as the numbers of their rows in X, so that a subset copies no values."""

    source: Rows
    numbers: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def take(self, places: np.ndarray) -> "_Table":
        return _Table(self.source, *(column[places] for column in self[1:]))

    def rows(self) -> Rows:
        return Rows("X", self.numbers[:, None]).through(lambda index: self.source.take(index[:, 0]))

    def sample_weight(self) -> np.ndarray | None:
        return self.weights if np.ptp(self.weights) else None


def _table(X: Any, y: np.ndarray, sample_weight: Any) -> tuple[_Table, np.ndarray]:
    """The samples and the classes. Their order depends on their values, and not on that in X."""
    rows, index, weights = Rows("X", X), np.arange(len(y)), np.ones(len(y))
    if sample_weight is not None:
        weights = check_array(
            for_sklearn("sample_weight", sample_weight), ensure_2d=False, dtype=np.float64,
            ensure_non_negative=True, input_name="sample_weight",
        )  # fmt: skip
        if weights.shape != y.shape:
            raise ValueError(f"sample_weight must have shape {y.shape}, got {weights.shape}.")
        if not len(index := index[weights > 0]):
            raise ValueError("sample_weight must not be zero for all samples.")
        # A small table of counts is spelled out, so that the folds can split a row's samples.
        if (weights == weights.round()).all() and weights.sum() <= MOST_SEEN:
            index, weights = index.repeat(weights[index].astype(int)), np.ones(len(y))
    direction = np.random.RandomState(0).standard_normal(X.shape[1])
    keys = np.concatenate([chunk.numpy() @ direction for chunk in rows.chunks()])
    classes, labels = np.unique(y[index], return_inverse=True)
    table = _Table(rows, index, labels, weights[index])
    return table.take(np.lexsort((labels, keys[index]))), classes


class DeepDictionaryClassifier(
    Versioned, ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """A dictionary network for any table of numbers, dense or sparse, and any labels.

    Features are centred and scaled. A dictionary layer sees only a row's direction, so each row
    also gains a constant, against which its length shows.

    Args:
        variant: "ddnn1", "ddnn2" or "ddnn3", as in `dictionary.preset`. Or "auto", which chooses
            by cross-validation among those three, a `Ridge`, and a `Ridge` on up to three `MOD`
            layers, whose `alpha` it chooses too.
        random_state: A seed or a `RandomState`, for the first atoms and the noise.
        n_atoms: The atoms of the first layer. By default a quarter of the samples up to 1,200, and
            at least enough for two in each class in the last layer.
        depth: The number of layers.
        alpha: The first layer's penalty on its codes.
        max_iter: The rounds of training in each layer.
        scale: "range" divides each feature by its range. "common" keeps their relative sizes, which
            suits features in one unit. "standard" divides each by its standard deviation. "auto"
            takes the one of these that does best in cross-validation.
        activation: "tanh", "softsign" or "identity".
        device: Where the network is trained and run.
        verbose: Whether to show progress bars.
        fine_tune: The epochs of `DeepDictionary.fine_tune` that follow.

    Attributes:
        network_: The `DeepDictionary`.
        classes_: The labels, sorted.
        best_params_: After a search, the chosen `variant`, `scale`, `depth` and `alpha`, and the
            `strength` of a ridge. The variant "ridge" has `depth` layers of `MOD` below it.
        cv_results_: After a search, a dict for each setting, with its `accuracy` and `log_loss`.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> X, y = load_wine(return_X_y=True)
        >>> model = DeepDictionaryClassifier("auto", random_state=0).fit(X[::2], y[::2])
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
        scale: str = "auto",
        activation: str = "tanh",
        device: str = "cpu",
        verbose: bool = False,
        fine_tune: int = 0,
    ) -> None:
        self.variant, self.random_state, self.n_atoms = variant, random_state, n_atoms
        self.depth, self.alpha, self.max_iter, self.scale = depth, alpha, max_iter, scale
        self.activation, self.device, self.verbose = activation, device, verbose
        self.fine_tune = fine_tune

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "DeepDictionaryClassifier":
        """Train a new network.

        A call that fails changes nothing. After Ctrl-C, `network_` has its finished steps, as in
        `DeepDictionary.fit`. During the search there are none.

        Args:
            X: (n_samples, n_features), dense or sparse.
            y: (n_samples,) labels of any type.
            sample_weight: (n_samples,) weights. A weight of 0 leaves a sample out.

        Returns:
            The estimator itself.
        """
        choice("variant", self.variant, ("auto", *PRESETS))
        choice("scale", self.scale, ("auto", *SCALES))
        integer("max_iter", self.max_iter, 1), integer("fine_tune", self.fine_tune, 0)
        with stepwise(self) as keep:
            X, y = for_sklearn("X", X), for_sklearn("y", y)
            X, y = validate_data(self, X, y, accept_sparse="csr")
            check_classification_targets(y)
            table, self.classes_ = _table(X, y, sample_weight)
            if len(self.classes_) < 2:
                raise ValueError("y has only one class, and a classifier needs two or more.")
            random = check_random_state(self.random_state)
            seed = int(random.randint(2**31))
            setting, sharpness = self._choose(table, random, seed)
            network = self._network(setting, len(table.numbers), self.max_iter)
            self.centre_, self.spread_ = _measure(table, setting.scale)
            rows = self._scaled(table.rows(), self.centre_, self.spread_)
            options = _options(table, seed, bool(self.verbose))

            def finish() -> None:
                self._sharpness = sharpness
                if len(network.scales) == len(network.layers):
                    if setting.variant == "ridge":
                        strength = network.layers[-1].get_buffer("objective")[0]
                        self.best_params_["strength"] = float(strength)
                    if sharpness is None or self.fine_tune:
                        some = table.take(random.permutation(rows.count)[:1000])
                        scores = network(self._scaled(some.rows(), self.centre_, self.spread_))
                        labels, weights = map(torch.from_numpy, (some.labels, some.weights))
                        self._sharpness = calibrate(scores.cpu(), labels.long(), weights)[0]
                keep(network_=network, n_iter_=self.max_iter)

            try:
                network.fit(rows, table.labels, **options)
                if self.fine_tune:
                    network.fine_tune(rows, table.labels, self.fine_tune, **options)
                finish()
            except KeyboardInterrupt:
                if len(network.scales):
                    finish()
                raise
        return self

    def _choose(
        self, table: _Table, random: np.random.RandomState, seed: int
    ) -> tuple[Setting, float | None]:
        """The setting to fit, and the factor on its scores if held-out samples have given one."""
        for stale in ("best_params_", "cv_results_"):
            self.__dict__.pop(stale, None)
        auto, scales = self.variant == "auto", SCALES if self.scale == "auto" else (self.scale,)
        given = Setting("ddnn2" if auto else self.variant, scales[0], self.depth, self.alpha)
        if not auto and len(scales) == 1:
            return given, None

        def scores(setting: Setting, train: np.ndarray, held: np.ndarray) -> Tensor:
            rounds = self.max_iter if setting.variant == "ridge" else _TRIAL_ROUNDS
            network, part = self._network(setting, len(train), rounds), table.take(train)
            scaling = _measure(part, setting.scale)
            network.fit(self._scaled(part.rows(), *scaling), part.labels, **_options(part, seed))
            found = network(self._scaled(table.take(held).rows(), *scaling)).cpu()
            return F.pad(found, (0, len(self.classes_) - found.shape[1]))

        folds = 5 if auto else 3
        search = Search(table.labels, table.weights, folds, random, scores, bool(self.verbose))
        if auto:
            chosen = search.best_network(scales, given)
        else:
            chosen = search.best(given._replace(scale=scale) for scale in scales)
        self.cv_results_ = search.results
        self.best_params_: dict[str, Any] = chosen._asdict() | {"strength": None}
        trial = search.trials.get(chosen)
        return chosen, None if trial is None else trial.sharpness

    def _network(self, setting: Setting, count: int, rounds: int) -> dictionary.DeepDictionary:
        """An untrained network for `count` samples."""
        given = None if self.n_atoms is None else integer("n_atoms", self.n_atoms, 1)
        if setting.variant != "ridge":
            least = 2 ** (integer("depth", self.depth, 1, 16) - 1) * len(self.classes_)
            atoms = given or max(min(count // 4, _MOST_ATOMS), 2 * least)
            integer("n_atoms", atoms, least, hint="The last layer needs an atom for each class.")
            return dictionary.preset(
                setting.variant, atoms, depth=self.depth, alpha=self.alpha, iterations=rounds,
                activation=self.activation,
            )  # fmt: skip
        atoms = given or min(max(count // 2, 8), _MOST_ATOMS)
        layers = [
            dictionary.MOD(
                max(1, atoms >> level),
                alpha=(setting.alpha or 0) * (_DEEPER if level else 1),
                l2=_SMOOTHNESS,
                positive=True,
                iterations=rounds,
            )
            for level in range(setting.depth)
        ]
        return dictionary.DeepDictionary(
            *layers, dictionary.Ridge(), activation=self.activation, normalize=bool(layers)
        )

    def transform(self, X: Any) -> np.ndarray:
        """The codes of the last dictionary, (n_samples, its atoms), or with none the scaled rows.

        Args:
            X: (n_samples, n_features), dense or sparse.
        """
        rows = self._checked(X)
        if depth := self._dictionaries():
            return self.network_.encode(rows, depth).cpu().numpy()
        return torch.cat([chunk[:, :-1].cpu() for chunk in rows.chunks()]).numpy()

    def _dictionaries(self) -> int:
        return sum(not isinstance(layer, dictionary.Ridge) for layer in self.network_.layers)

    @property
    def _n_features_out(self) -> int:
        depth = self._dictionaries()
        return (
            len(self.network_.layers[depth - 1].get_buffer("atoms"))
            if depth
            else self.n_features_in_
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, (n_samples, n_classes): the softmax of the scaled scores.

        The search fits that one factor on held-out samples. If `variant` and `scale` leave nothing
        to search, or with `fine_tune`, it is fitted on the training samples.

        Args:
            X: (n_samples, n_features), dense or sparse.
        """
        scores = torch.from_numpy(self._scores(X))
        if (sharpness := getattr(self, "_sharpness", None)) is None:
            raise ValueError(
                "This estimator was fitted before predict_proba existed. Fit it again."
            )
        return (scores.double() * sharpness).softmax(1).numpy()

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

    def _checked(self, X: Any) -> Rows:
        check_is_fitted(self, "network_")
        X = validate_data(self, for_sklearn("X", X), accept_sparse="csr", reset=False)
        return self._scaled(Rows("X", X), self.centre_, self.spread_)

    def _scores(self, X: Any) -> np.ndarray:
        rows = self._checked(X)
        return self.network_(rows).cpu().numpy()

    def _scaled(self, rows: Rows, centre: np.ndarray, spread: np.ndarray) -> Rows:
        refuse_mps(torch.device(self.device))
        mean, divisor = (torch.tensor(v, device=self.device) for v in (centre, spread))

        def prepared(chunk: Tensor) -> Tensor:
            values = ((chunk.to(mean) - mean) / divisor).to(math_dtype(chunk.dtype))
            return F.pad(values, (0, 1), value=_CONSTANT)

        return rows.through(prepared)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _options(table: _Table, seed: int, progress: bool = False) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(seed)
    return {"generator": generator, "progress": progress, "sample_weight": table.sample_weight()}


def _measure(table: _Table, scale: str) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean, and divisors that give the rows a mean square length of 1."""
    moments, low, high, rows = StandardScaler(), np.inf, -np.inf, table.rows()
    for places in rows.indices():
        values = rows.take(places).double().numpy()
        moments.partial_fit(values, sample_weight=table.weights[places.numpy()])
        low, high = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))
    if not np.any(high > low):
        raise ValueError("Nothing can be learned from X, whose rows are all the same.")
    sizes = {"range": high - low, "common": 1.0, "standard": moments.scale_}[scale]
    spread = np.where(high > low, sizes, np.inf)
    return moments.mean_, spread * (np.sqrt((moments.var_ / spread**2).sum()) or 1)
