"""What a process that sees no GPU has in place of one."""
