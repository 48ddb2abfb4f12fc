"""Checks a result by another road than the one that made it. Imports no layout table."""
