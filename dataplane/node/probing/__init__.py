"""Finding out with real packets whether pod traffic reaches each peer, and by which way."""
