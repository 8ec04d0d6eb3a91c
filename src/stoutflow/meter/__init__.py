"""Captures and NetFlow to records and events. Most modules load Numba, so import them lazily."""
