"""The connections between members' monitor threads."""
