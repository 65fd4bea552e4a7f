"""tlpool inside pytest."""
