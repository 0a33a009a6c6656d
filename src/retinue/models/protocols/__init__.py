"""The wire protocols. Nothing here does I/O.

Each protocol has two modules. `*_request.py` holds its `Codec`, which writes a request's body, and
`*_stream.py` holds its `Decoder`, which reads a response's events. They share the other modules,
of which `codec.py` is the place to start.
"""
