"""Host work in other processes: local ones, or those of a Ray cluster.

Both get a recipe from `packaging`, and run it with `worker`. `local` and `process_main` serve one
machine. The rest is for Ray, which is imported only when a pass needs it.
"""
