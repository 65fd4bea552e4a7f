"""Reports as files: JSON, CSV and HTML."""
