"""Refuses recipes whose parts or shards could share an example."""
