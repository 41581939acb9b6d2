"""The graph as a static SVG: what to open, where it goes, and the drawing."""
