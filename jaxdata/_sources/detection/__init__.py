"""Images with annotated objects. Each reader brings its files to the one form of `source.py`."""
