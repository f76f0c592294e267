"""`engine bench`: a sweep of sizes, for the engine and for each peer that is installed."""
