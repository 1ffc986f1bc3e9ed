"""Carrying out steps on the device."""
