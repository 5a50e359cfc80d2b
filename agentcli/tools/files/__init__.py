"""The built-in tools that read, search and change files."""
