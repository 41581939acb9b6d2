"""The offline report: its tables, its thumbnails, the order of ranks, and the page."""
