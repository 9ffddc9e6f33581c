"""Records what a pass allocates and launches, and plays that back from C++, where it costs the host far less."""
