"""The IPython extension: magics, root names and formatters."""
