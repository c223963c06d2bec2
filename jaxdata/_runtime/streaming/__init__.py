"""Runs the stages whose elements can only be made in order.

Each stage is a generator of `Block`s. A block carries a *mark*: a few integers from which the
stage can start again at that block's first row. A saved state holds a mark, and never an example.
"""
