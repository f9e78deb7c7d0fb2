"""`serve`: models behind the HTTP protocols that existing clients speak, and a web page."""
