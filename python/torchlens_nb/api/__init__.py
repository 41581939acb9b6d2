"""The public functions, which wrap records in handles."""
