"""What an engine knows of itself: stalls, counters, the flight recorder and the timeline."""
