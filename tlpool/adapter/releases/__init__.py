"""Where the releases of TileLang differ."""
