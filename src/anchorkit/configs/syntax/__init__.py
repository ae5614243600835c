"""Config files as values that remember where they were written, whatever their language."""
