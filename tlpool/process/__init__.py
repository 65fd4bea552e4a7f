"""Child processes: starting them, talking to them, limiting them and ending them."""
