"""Ordinary ABC, and telling it from the native dialect."""
