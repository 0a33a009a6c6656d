"""What the bytes of format 1 mean: its journals, and the sends of the calls that it left open."""
