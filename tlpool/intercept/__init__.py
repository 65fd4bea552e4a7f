"""Inside a user's program: seeing each kernel that it asks TileLang for."""
