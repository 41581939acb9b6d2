"""The check for NaN and infinity: which values hold them, where they began, and if they matter."""
