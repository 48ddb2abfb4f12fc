"""How numbers are stored: casts and quantisation schemes. Knows no model."""
