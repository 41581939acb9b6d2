"""The user's variables."""

from torchlens_nb.explorer.names import variables as variables
