"""`python -m torchlens_nb` is the `torchlens-nb` command."""

from torchlens_nb.cli.main import main

raise SystemExit(main())
