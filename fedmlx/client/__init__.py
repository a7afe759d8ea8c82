"""The agent that trains on a client."""

import logging

log = logging.getLogger(__name__)
