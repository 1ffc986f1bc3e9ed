"""Penalties and sampling."""
