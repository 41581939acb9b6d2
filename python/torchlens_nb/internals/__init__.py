"""Every reliance on torch's internals, so that a new release can break only this folder."""
