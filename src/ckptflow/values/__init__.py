"""Where a source tensor's numbers come from. Knows no model."""
