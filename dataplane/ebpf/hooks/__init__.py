"""Putting the programs on links. Read `links` first: it says which program belongs on which link."""
