"""The resident server: one dispatcher and its workers, which all of a user's programs share."""
