"""Runs the stages whose elements can only be made in order.

Each stage is a generator of `Block`s. Every row has a *mark*: a few integers from which the stage
can start again at that row. A saved state holds a mark, and never an example. Where blocks end
depends on timing, and no mark does, so all hosts save the same state.
"""
