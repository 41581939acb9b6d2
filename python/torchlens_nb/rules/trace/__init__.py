"""The rules that read one trace. Each file is one rule."""
