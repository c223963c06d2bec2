"""Ops that change the values of "image" and move nothing."""
