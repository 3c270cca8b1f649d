"""The code behind `publish.py`, which writes the docs' figures from `results.json`."""
