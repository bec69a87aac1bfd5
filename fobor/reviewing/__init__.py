"""`fobor review`: a page on which a person names groups of a site's photos, and the bundle learns from that."""
