"""Reading of tables as regular series, and the windows and statistics of those series."""
