"""Scoring forecasts against the truth, as WeatherBench 2 does."""
