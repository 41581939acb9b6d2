"""The package version, in the lowest layer because documents record it."""

__version__ = "0.1.0"
