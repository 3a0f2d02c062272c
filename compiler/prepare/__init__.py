"""The named passes that bring a function from normal form to what the planner reads."""
