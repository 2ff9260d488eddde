"""The inference runtime. Upper layers use only `job`, `request_context`, `loader` and `song_engine`."""
