"""The `torchlens-nb` command."""
