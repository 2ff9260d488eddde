"""YuE2 as a page, an HTTP API and tools for agents, in one process. Start it with `yue2-studio`."""

__version__ = "0.1.0"
