"""`cache`: runs a recipe once, and keeps its elements in memory or in a folder."""
