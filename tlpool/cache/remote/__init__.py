"""A second tier behind the cache: entries as objects in a bucket, on a web server or in a folder."""
