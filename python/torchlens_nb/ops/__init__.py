"""What is known about each torch function."""
