"""What `fatattn bench` and `fatattn tune` time, and how."""
