"""What must not depend on what: change some cells of the input, and see which results move."""
