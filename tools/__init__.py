"""Commands for developers and for checking an install."""
