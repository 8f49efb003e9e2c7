"""Non-negative factorisation beside scikit-learn. Both sides make their default fit."""

import collections
import functools
import itertools
import re
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regdeep_native import dictionary

from .harness import Case, Peer, Run
from .machine import Machine
from .sparse import similar

_LINES = 60


@functools.cache
def word_counts(passages: int) -> Tensor:
    """Sparse (passages, words) counts of real text: the source of Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [*sorted(root.glob("*.py")), *sorted(root.glob("[a-r]*/*.py"))]
    texts = (file.read_text("utf-8", "replace").lower().splitlines() for file in files)
    parts = (" ".join(t[i : i + _LINES]) for t in texts for i in range(0, len(t), _LINES))
    bags = [
        collections.Counter(re.findall("[a-z]{3,}", part))
        for part in itertools.islice(parts, passages)
    ]
    uses = collections.Counter(word for bag in bags for word in bag)
    words = {word: j for j, word in enumerate(word for word, n in uses.items() if n > 1)}
    entries = [(i, words[w], n) for i, bag in enumerate(bags) for w, n in bag.items() if w in words]
    table = torch.tensor(entries).T
    shape = len(bags), len(words)
    return torch.sparse_coo_tensor(
        table[:2], table[2].float(), shape, check_invariants=True
    ).coalesce()


def patches(machine: Machine, count: int, side: int) -> Tensor:
    """Rows of a colour photograph, which unlike digits have no zeros."""
    return machine.images(count, side, side).flatten(1)


def as_array(x: Tensor) -> Any:
    if not x.is_sparse:
        return x.cpu().numpy()
    from scipy import sparse

    return sparse.csr_matrix((x.values().cpu().numpy(), x.indices().cpu().numpy()), x.shape)


def loss_of(x: Tensor, kl: bool, known: Tensor | None = None) -> Callable[[Any], Tensor]:
    """The loss of a pair of codes and atoms. All fits that are almost exact count as equal."""

    def loss(factors: Any) -> Tensor:
        w, h = (torch.as_tensor(factor).to(x.device, torch.float64) for factor in factors)
        if x.is_sparse:
            (row, column), values = x.indices(), x.values().double()
            model = (w[row] * h.T[column]).sum(1)
            rest = w.sum(0) @ h.sum(1) if kl else ((w.T @ w) * (h @ h.T)).sum() / 2
            rest = rest - (model.sum() if kl else model.square().sum() / 2)
        else:
            values, model, rest = x.double(), w @ h, w.new_zeros(())
            if known is not None:
                values, model = values[known], model[known]
        if kl:
            terms = values.xlogy(values / model.clamp_min(1e-7)) - values + model
            return terms.sum() + rest + 1e-4 * values.sum()
        return (values - model).square().sum() / 2 + rest + 1e-5 * values.square().sum()

    return loss


def fitting(kind: Any, x: Tensor, rank: int, **options: Any) -> Run:
    """W and H from our estimator or from scikit-learn's."""
    data = as_array(x)

    def run() -> tuple[Any, Any]:
        model = kind(rank, random_state=0, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(Maximum number of iterations|has not converged)")
            return model.fit_transform(data), model.components_

    return run


def scikit_learn(x: Tensor, rank: int, **options: Any) -> Run:
    from sklearn.decomposition import NMF

    return fitting(NMF, x, rank, **options)


def with_layer(layer: Any, x: Tensor, **masking: Any) -> Run:
    def run() -> tuple[Tensor, Tensor]:
        layer.fit(x, generator=torch.Generator().manual_seed(0), progress=False, **masking)
        return layer(x, **masking), layer.atoms

    return run


def _case(machine: Machine, x: Tensor, rank: int, kl: bool, target: float) -> Case:
    rank = machine.shrunk(rank, 2)
    options = {"solver": "mu", "beta_loss": "kullback-leibler"} if kl else {}
    layer = dictionary.NMF(rank, loss="kl" if kl else "frobenius")
    if machine.on_gpu:
        ours = with_layer(layer, x.to(machine.device))
    else:
        from regdeep_native import estimators

        ours = fitting(estimators.NMF, x, rank, **options)

    def floor() -> float:
        rounds = len(layer.fit(x.to(machine.device), progress=False).objective)
        entries = len(x.values()) if x.is_sparse else int(x.count_nonzero())
        return rounds * (8 if kl else 4) * entries * rank / machine.flops

    # Word counts have many local minima within half a percent, and either side may find the lower.
    slack = (1.005 if x.is_sparse else 1.0, 1.1) if machine.sizes.shrink == 1 else (1.1, 1.2)
    prepare = functools.partial(scikit_learn, x, rank, **options)
    return Case(
        ours, [Peer("scikit-learn", prepare, target, similar(loss_of(x, kl), *slack))], floor, "FMA"
    )


def multiplicative(machine: Machine) -> Case:
    x, rank = machine.digits[: machine.shrunk(5000)], machine.shrunk(32, 2)
    prepare = functools.partial(scikit_learn, x, rank, solver="mu", tol=0)
    peer = Peer("scikit-learn", prepare, None, similar(loss_of(x, False), 1.01, 1.1))
    work = 200 * 4 * int(x.count_nonzero()) * rank
    return Case(
        with_layer(dictionary.Multiplicative(rank), x), [peer], lambda: work / machine.flops, "FMA"
    )


def rows(machine: Machine) -> dict[str, Callable[[], Case]]:
    def digits(count: int) -> Tensor:
        return machine.digits[: machine.shrunk(count)]

    def counts(passages: int) -> Tensor:
        return word_counts(machine.shrunk(passages) // machine.sizes.shrink + 20)

    def photos() -> Tensor:
        return patches(machine, machine.shrunk(4000), machine.shrunk(16, 3))

    return {
        "nmf-digits": lambda: _case(machine, digits(5000), 32, False, 5),
        "nmf-patches": lambda: _case(machine, photos(), 32, False, 5),
        "nmf-words": lambda: _case(machine, counts(5000), 32, False, 3),
        "nmf-kl-digits": lambda: _case(machine, digits(2000), 32, True, 5),
        "nmf-kl-words": lambda: _case(machine, counts(3000), 20, True, 5),
        "nmf-multiplicative": lambda: multiplicative(machine),
    }
