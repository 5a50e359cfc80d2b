"""The built-in `web_fetch` tool."""
