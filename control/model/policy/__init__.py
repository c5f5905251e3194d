"""From every policy API to ordered rules for each local pod."""
