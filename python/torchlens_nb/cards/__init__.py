"""From facts to static HTML and text."""
