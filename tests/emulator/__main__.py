from . import VARIANTS, variant

for name in VARIANTS:
    variant(name)
