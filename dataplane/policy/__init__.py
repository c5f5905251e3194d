"""Network policy as the backends know it: ordered rules over groups of addresses."""
