"""The coordinator: the rules of a round, the state folder and the daemon around them."""

import logging

log = logging.getLogger(__name__)
