"""The service map: who talks to whom, from the sums of one node or of all."""
