"""The wire protocols. Each is a codec, which does no I/O: a request module and a stream module."""
