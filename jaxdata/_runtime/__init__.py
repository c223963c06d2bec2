"""Runs a plan: threads, transfers, the compiled program and the iterator."""
