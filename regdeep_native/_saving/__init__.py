"""Files that hold a module's constructor arguments with its state."""

from ._file import load, save

__all__ = ["load", "save"]
