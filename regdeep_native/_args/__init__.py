"""Each op's argument checks, shared by `ops` and `reference`."""

from . import bilateral, gibbs, sparse

__all__ = ["bilateral", "gibbs", "sparse"]
