from support.routes import roomy_path  # noqa: F401
