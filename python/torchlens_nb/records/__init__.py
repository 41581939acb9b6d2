"""Plain typed data for one capture, selectors, and where values are kept."""
