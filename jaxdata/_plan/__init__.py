"""Stages as plain data, and positions to record indices."""
