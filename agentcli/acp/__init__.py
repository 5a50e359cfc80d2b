"""The Agent Client Protocol, version 1, through which an editor drives sessions."""
