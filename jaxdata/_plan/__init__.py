"""Stages as plain data, and positions to record indices. No threads and no I/O."""
