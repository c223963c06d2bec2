"""Ops that move pixels, and with them masks, boxes and keypoints."""
