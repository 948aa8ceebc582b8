from preparing_fixtures import encoded, unsynced  # noqa: F401
