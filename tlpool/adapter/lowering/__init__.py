"""Having TileLang turn a request into cache entries."""
