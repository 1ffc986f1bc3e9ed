"""Bitmasks, penalties and sampling."""
