"""Speed-ups that rely on TileLang's insides."""
