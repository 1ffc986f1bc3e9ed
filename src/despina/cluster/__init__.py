"""Starting engine processes and talking to them."""
