"""Bytes on disk: where each tensor lies in a file, and how to frame new ones. Knows no model."""
