"""Attention that reads only the keys that a mask lets through."""
