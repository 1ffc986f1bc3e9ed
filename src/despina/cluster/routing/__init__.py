"""The clients of engines, and sharing requests among them."""
