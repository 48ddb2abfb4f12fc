from support.fake_hub import hub, waits  # noqa: F401
