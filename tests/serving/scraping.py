"""The service's metrics, as Prometheus parses them."""

from prometheus_client.parser import text_string_to_metric_families


def points(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
