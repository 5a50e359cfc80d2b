"""`agentcli serve`: a page and Mastra's routes, over HTTP."""
