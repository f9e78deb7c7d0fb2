"""Parsers for the syntax inside catalog messages. `formats.messages` composes them."""
