"""Fixed-size records of any game, whose features a user's function lists."""
