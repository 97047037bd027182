"""The HTTP server.

launch.py, app.py, guards.py    the process, the FastAPI app, and what stands before its routes
routes.py, responses.py         paths, event streams and disconnects
"""
