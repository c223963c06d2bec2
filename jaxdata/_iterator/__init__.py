"""Runs a recipe: fetches rows, prefetches batches, and saves its place."""
