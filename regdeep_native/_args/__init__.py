"""Each op's argument checks, shared by `ops` and `reference`."""

from . import bilateral, gibbs, images, lattice, sparse

__all__ = ["bilateral", "gibbs", "images", "lattice", "sparse"]
