"""Tools that a chat can run: functions, the built-in ones, and those of MCP servers."""
