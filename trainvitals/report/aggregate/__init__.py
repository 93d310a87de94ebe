"""Adds events up, in bounded memory."""
