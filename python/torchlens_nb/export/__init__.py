"""Files: the report, the snapshot and the saved trace."""
