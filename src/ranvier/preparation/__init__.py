"""A user's data and a recipe, made to suit each other before anything is trained or predicted."""
