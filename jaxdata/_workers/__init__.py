"""Host work on a Ray cluster. Ray is imported only when a pass first needs it.

A trainer's executor asks the cluster's one coordinator for some rows of a recipe. The coordinator
starts a Ray task for them, or hands out the result of one that it started for another trainer.
"""
