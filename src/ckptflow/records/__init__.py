"""The small documents that stages hand to each other and leave beside a result."""
