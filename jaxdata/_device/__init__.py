"""The compiled program, where its outputs go, and the data that stays on the devices."""
