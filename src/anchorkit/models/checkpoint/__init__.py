"""Files that torch saved, read without torch and without running their code."""
