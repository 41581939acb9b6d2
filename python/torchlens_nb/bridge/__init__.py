"""Adapters for treescope and TorchLens."""
