"""Convert language-model checkpoints between formats, and prove each result right."""
