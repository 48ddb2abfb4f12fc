"""Runs a plan: chunks, threads, casts, quantisation and digests. Knows no model."""
