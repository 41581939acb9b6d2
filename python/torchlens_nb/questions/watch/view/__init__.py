"""How a run is shown: its card, its chart, its widget and its report."""
