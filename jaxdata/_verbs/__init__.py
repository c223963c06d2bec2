"""One module for each verb, and the `Stage` that they all fill in."""
