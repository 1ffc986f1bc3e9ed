"""Planning, starting and watching engines, and routing requests among them."""
