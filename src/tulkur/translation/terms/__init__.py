"""Makes translations use the terms of a glossary."""
