"""Two training runs -> the first step at which they part, and why."""
