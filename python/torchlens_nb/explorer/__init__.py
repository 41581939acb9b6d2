"""The widget, its request handlers and the built bundle."""
