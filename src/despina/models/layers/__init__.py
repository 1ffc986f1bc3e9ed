"""The parts that a family composes."""
