"""Reports on what fused, what did not, and why."""
