"""Virtual clients, clock and faults around the real coordinator and agent."""

import logging

log = logging.getLogger(__name__)
