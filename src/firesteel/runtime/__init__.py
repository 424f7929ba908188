"""Turns a schedule into a callable."""
