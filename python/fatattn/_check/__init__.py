"""What `fatattn check` runs."""
