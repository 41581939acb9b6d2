"""From records to scopes, and the static SVG."""
