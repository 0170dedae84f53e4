"""The live page at /: the record of answered requests, the routes, and the files in `static/`."""
