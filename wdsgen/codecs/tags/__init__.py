"""Removing position and owner tags from pictures and videos without decoding them, one format to a file.

Each format lists what may stay: what decoding, colour, orientation and timing need, and plain facts such as
the encoder's name. Everything else goes, so a maker's private block needs no rule.
"""
