"""What can be wrong with an update before its tensors are looked at. Both sides check."""

from fedmlx.protocol.limits import MAX_EXAMPLES, MAX_METRIC_NAME, MAX_METRICS
from fedmlx.protocol.messages import Update


def objection(update: Update) -> str | None:
    if update.examples == 0:
        return "it has no examples to train on; check its data"
    if update.examples is not None and not 0 < update.examples <= MAX_EXAMPLES:
        return f"it claims {update.examples} examples; the count must be above 0 and at most {MAX_EXAMPLES:,}"
    if not 0 <= update.validation_examples <= MAX_EXAMPLES:
        return f"it claims {update.validation_examples} validation examples; the most is {MAX_EXAMPLES:,}"
    for metrics in (update.metrics, update.validation):
        if len(metrics) > MAX_METRICS:
            return f"it has {len(metrics)} metrics; the most is {MAX_METRICS}"
        if not all(0 < len(name.encode()) <= MAX_METRIC_NAME and name.isprintable() for name in metrics):
            return f"a metric's name must be 1 to {MAX_METRIC_NAME} bytes of printable text"
    return None
