"""One folder for each question, with its call, its measuring, its card and its result."""
