"""What a state folder says of its run, with or without the daemon. Only `export` needs MLX."""

from fedmlx.coordinator.reports.history import history as history
from fedmlx.coordinator.reports.status import status as status
