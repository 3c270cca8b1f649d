"""The ways in which programs write each operation. These modules read calls and edit nothing."""
