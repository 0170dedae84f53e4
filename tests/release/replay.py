"""Sends the HTTP calls of surface/http.json, and describes the replies by their keys."""

import json

from prometheus_client.parser import text_string_to_metric_families


def send(http, call, adapter):
    """`adapter` is a PEFT folder under the service's `lora_dirs`."""
    call = json.loads(json.dumps(call).replace("<adapter>", str(adapter)))
    files = {field: (adapter / file).read_bytes() for field, file in call.get("files", {}).items()}
    parts = {part: call[part] for part in ("params", "json", "data") if part in call}
    return http.request(call["method"], call["path"], files=files or None, **parts)


def keys(value, prefix=""):
    """Such as `data.name`, for {"data": [{"name": ...}]}."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in {prefix + name} | keys(item, f"{prefix}{name}.")}
    return set()


def series(text):
    """Each metric's type and labels."""
    return {
        sample.name: {"type": family.type, "labels": sorted(sample.labels)}
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
