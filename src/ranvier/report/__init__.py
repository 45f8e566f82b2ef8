"""`ranvier report`: one HTML page about one or more runs, which needs no network and runs no script."""
