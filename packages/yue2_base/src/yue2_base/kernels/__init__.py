"""Device-specific implementations of single operations. Each has a plain torch reference that is also its fallback."""
