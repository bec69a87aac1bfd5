"""`fobor serve`: a bundle behind an HTTP endpoint. It needs the server extra."""
