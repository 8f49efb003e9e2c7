"""The partition function, exactly or by annealed importance sampling, and the pseudo-likelihood."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._kernels import draw
from ._parameters import Network
from ._units import BINARY, softplus

MAX_EXACT_BITS = 25
# In terms of one unit in one state: the overhead of a step of annealing, and a second's work.
_STEP_TERMS, _FEW_TERMS = 12_000, 2**26


class Estimate(NamedTuple):
    """An estimate of log Z.

    Attributes:
        value: In nats.
        error: Its standard error, which is 0 for an exact one.
    """

    value: float
    error: float


def exact_bits(net: Network) -> tuple[float, float]:
    """log2 of the number of visible states, and of hidden states."""
    sites, options = len(net.b) // net.units.categories, max(2, net.units.categories)
    return math.inf if net.units.family == "gaussian" else sites * math.log2(options), len(net.c)


def exact_is_quick(net: Network, chains: int, steps: int) -> bool:
    """Whether the exact sum has no more terms than annealing, or too few to matter."""
    bits, units = min(exact_bits(net)), len(net.b) + len(net.c)
    annealing = steps * (chains * units + _STEP_TERMS)
    return bits <= MAX_EXACT_BITS and 2**bits * units <= max(annealing, _FEW_TERMS)


def exact(net: Network, progress: bool) -> Estimate:
    """Lists the states of the smaller layer, and sums the other one out."""
    visible_bits, hidden_bits = exact_bits(net)
    if min(visible_bits, hidden_bits) > MAX_EXACT_BITS:
        raise ValueError(
            f"method='exact' needs a layer with at most 2^{MAX_EXACT_BITS} states, and the smaller "
            f"has 2^{min(visible_bits, hidden_bits):.0f}. Use method='ais'."
        )
    b, c, hidden = net.b, net.c, hidden_bits <= visible_bits
    group = 1 if hidden else net.units.categories
    base, sites = max(2, group), len(c) if hidden else len(b) // group
    places = base ** torch.arange(sites, device=b.device)
    total, step = b.new_full((), -math.inf), max(16, 2**17 // max(len(b), len(c)))
    for first in tqdm(range(0, base**sites, step), "log Z", disable=not progress, delay=2):
        numbers = torch.arange(first, min(first + step, base**sites), device=b.device)
        digits = numbers[:, None] // places % base
        if hidden:
            h = digits.to(b.dtype)
            terms = h @ c + net.units.log_sum(net.down(h), b)
        else:
            terms = -net.free_energy(net.units.rows("v", digits, len(b), b.dtype))
        total = torch.logaddexp(total, terms.logsumexp(0))
    return Estimate(float(total), 0.0)


def _anneal(
    net: Network, base: Tensor, v: Tensor, betas: list[float], key: Tensor, progress: bool
) -> tuple[Tensor, Tensor]:
    """Moves `v` along `betas`, and returns it with its log importance weights.

    At β the weights and hidden biases are β times the model's, and the visible bias lies that far
    from `base` to the model's.
    """
    b, c, log_weight = net.b, net.c, v.new_zeros(len(v), dtype=torch.float64)
    for step in tqdm(range(1, len(betas)), "log Z", disable=not progress, delay=2):
        old, new, activation = betas[step - 1], betas[step], net.up(v).add_(c)
        bias, tempered = torch.lerp(base, b, new), new * activation
        log_weight += (softplus(tempered) - softplus(old * activation)).sum(1)
        log_weight += net.units.log_prior(v, bias)
        log_weight -= net.units.log_prior(v, torch.lerp(base, b, old))
        h = draw(tempered, None, BINARY, key, 2 * step)
        v = draw(net.down(h).mul_(new), bias, net.units, key, 2 * step + 1)
    return v, log_weight


def annealed(
    full: Network,
    reverse: bool,
    data: Tensor | None,
    chains: int,
    steps: int,
    key: Tensor,
    progress: bool,
) -> Estimate:
    """Anneals from independent units to the model, or back from `data` or from annealed states."""
    net, q = full.subspace()
    data = data if data is None or q is None else data @ q

    def forward(base: Tensor, count: int, key: Tensor) -> tuple[Tensor, Tensor]:
        start = draw(base.expand(chains, -1), None, net.units, key, 1)
        return _anneal(net, base, start, [s / count for s in range(count + 1)], key, progress)

    # The path is shortest from the model's own means, which the data or a short run estimates.
    known = forward(net.b, steps // 10 + 1, key ^ 1)[0] if data is None else data
    means = net.units.mean(net.down((net.up(known) + net.c).sigmoid()) + net.b).mean(0)
    base = net.units.activation(means)
    if reverse:
        start = forward(base, steps, key ^ 2)[0] if data is None else data
        start = start[torch.arange(chains, device=start.device) * len(start) // chains]
        betas = [s / steps for s in range(steps, -1, -1)]
        log_weight = _anneal(net, base, start, betas, key, progress)[1]
    else:
        log_weight = forward(base, steps, key)[1]

    weight = (log_weight - log_weight.max()).exp()
    ratio = float(log_weight.max() + weight.mean().log())
    start_value = float(net.units.log_sum(torch.zeros_like(base).double(), base.double()))
    constant = len(net.c) * math.log(2) + 0.5 * (len(full.b) - len(base)) * math.log(2 * math.pi)
    error = float(weight.std() / weight.mean()) / math.sqrt(chains)
    return Estimate(start_value + constant + (-ratio if reverse else ratio), error)


def pseudo_likelihood(net: Network, v: Tensor, sites: list[int]) -> Tensor:
    """Σ log p(a site | the rest) over `sites`."""
    group, b = net.units.categories, net.b
    options = torch.eye(group) if group > 1 else torch.tensor([[0.0], [1.0]])
    activation, total = net.up(v) + net.c, v.new_zeros(len(v))
    present = softplus(activation)
    for site in sites:
        units = slice(site * group, (site + 1) * group)
        picks = v.new_zeros((group, len(b)))
        picks[:, units].fill_diagonal_(1)
        columns, gains = net.up(picks), []
        for option in options.to(v):
            change = option - v[:, units]
            hidden = softplus(activation.addmm(change, columns)) - present
            gains.append(hidden.sum(1) + change @ b[units])
        total -= torch.stack(gains).logsumexp(0)
    return total
