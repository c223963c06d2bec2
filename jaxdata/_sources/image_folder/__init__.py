"""Folders of images, one for each class."""
