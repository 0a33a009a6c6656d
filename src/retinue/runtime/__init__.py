"""What a program opens to run agents: the supervisor, and shortcuts for a single turn."""
