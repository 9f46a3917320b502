"""Whether a kernel got slower between two runs: `tunecli compare` and `bench --baseline`."""
