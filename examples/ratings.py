"""Predict ratings with a categorical RBM that learns from the known ones alone."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import regdeep_native
from regdeep_native import rbm

STARS = 5
Ratings = tuple[Tensor, Tensor, Tensor]  # the user, the item, and 1 to 5 stars


def made_up(users: int, items: int, share: float) -> Ratings:
    """Ratings from four tastes, an item's quality and noise, of which a `share` are known."""
    g = torch.Generator().manual_seed(0)
    tastes, traits = (torch.randn(n, 4, generator=g) for n in (users, items))
    user, item = (torch.rand(users, items, generator=g) < share).nonzero().T
    score = 0.5 * (tastes[user] * traits[item]).sum(1) + 0.4 * torch.randn(items, generator=g)[item]
    noise = 0.4 * torch.randn(len(user), generator=g)
    return user, item, (3.2 + score + noise).round().clamp(1, STARS).long()


def read(path: Path) -> Ratings:
    """Lines that start with a user, an item and whole stars, as in MovieLens's u.data."""
    table = torch.from_numpy(np.loadtxt(path, np.int64, usecols=(0, 1, 2), ndmin=2))
    user, item = (column.unique(return_inverse=True)[1] for column in table.T[:2])
    return user, item, table[:, 2]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.ratings", description=__doc__)
    parser.add_argument("--data", type=Path, help="lines of: user item stars (default: made up)")
    parser.add_argument("--users", type=int, default=4000, help="of the made-up ratings")
    parser.add_argument("--epochs", type=int, default=200, help="at the most")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--save", type=Path, metavar="FILE", help="where to write the model")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    user, item, stars = read(args.data) if args.data else made_up(args.users, 300, 0.2)
    tested = torch.rand(len(user)) < 0.1
    shape = (int(user.max()) + 1, int(item.max()) + 1)
    # Categories count from 0. A stored 0 is a known rating of one star.
    places, categories = torch.stack([user, item])[:, ~tested], stars[~tested] - 1
    known = torch.sparse_coo_tensor(places, categories, shape, check_invariants=True)
    held, learned = torch.randperm(shape[0]).tensor_split([shape[0] // 10])

    model = rbm.RBM(shape[1], 64, "categorical", categories=STARS, device=args.device)
    model.init_bias(known, mask="stored").fit(
        known.index_select(0, learned), args.epochs, lr=0.1, momentum=0.9, weight_decay=1e-3,
        mask="stored", validation=known.index_select(0, held), patience=20,
    )  # fmt: skip
    chances = model.predict(known, "stored", at=(user[tested], item[tested])).cpu()
    sums, counts = (places[1].bincount(w, shape[1]) for w in (categories + 1.0, None))
    guesses = {
        "each item's mean": torch.where(counts > 0, sums / counts, 3.0)[item[tested]],
        "the RBM": chances @ torch.arange(1.0, STARS + 1),
    }
    print(f"{len(user):,} ratings; stopped after {len(model.history['free_energy'])} epochs")
    for name, guess in guesses.items():
        print(f"RMSE of {name}: {(guess - stars[tested]).square().mean().sqrt():.3f} stars")
    if args.save:
        regdeep_native.save(model, args.save)


if __name__ == "__main__":
    main()
