"""Software pipelining: the passes that start a loop's loads some iterations before their tiles are used."""
