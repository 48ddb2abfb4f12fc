"""The stage functions, shared by the workflow's scripts, the command line and the Python API."""
