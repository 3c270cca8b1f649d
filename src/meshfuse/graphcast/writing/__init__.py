"""The file of a forecast: what it holds, its layouts, its formats, and going on with it."""
