"""One module for each verb of `yue2-eval`."""
