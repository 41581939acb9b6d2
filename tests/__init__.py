"""A regular package, because IPython 7 puts another one named `tests` on the path."""
