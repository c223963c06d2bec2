"""Threads: the pool, how many work at once, and the lock around users' functions."""
