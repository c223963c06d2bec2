"""Lines of text, JSON Lines and WebDataset shards: indexed if plain, and streams if compressed."""
