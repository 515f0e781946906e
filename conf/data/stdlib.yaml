# The modules at the top of this Python's standard library: real text that needs no download.
name: stdlib
