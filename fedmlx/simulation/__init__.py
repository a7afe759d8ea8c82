"""Virtual clients, clock and faults around the real coordinator and agent."""
