"""Pairs the ops of two recordings by structure, for comparisons and for notes."""
