"""The service's metrics, as Prometheus parses them."""

from prometheus_client.parser import text_string_to_metric_families

from rlserve.serving.metrics import HISTOGRAMS, SERIES

# Every series that Prometheus stores, where a histogram becomes three.
RAY_SERIES = SERIES + tuple(
    each._replace(name=f"{each.name}_{part}", labels=each.labels + labels)
    for each in HISTOGRAMS
    for part, labels in (("bucket", ("le",)), ("sum", ()), ("count", ()))
)


def points(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
