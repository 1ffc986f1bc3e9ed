"""Placing ranks, starting their processes, and finding those on other machines."""
