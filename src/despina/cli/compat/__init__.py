"""Drop-in replacements for the command lines of other servers."""
