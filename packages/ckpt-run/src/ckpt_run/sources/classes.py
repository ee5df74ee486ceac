"""The names that the datasets library keeps beside a column of class numbers."""

import json
from collections.abc import Mapping
from typing import Any

from ckpt_run.records.labels import ClassNumber


def stored_features(metadata: Mapping[bytes, bytes] | None) -> Any:
    """From the schema of a Parquet or Arrow file; None if another program wrote it."""
    try:
        return json.loads((metadata or {})[b"huggingface"])["info"]["features"]
    except (LookupError, TypeError, ValueError, RecursionError):
        return None


def features_of(dataset: Any) -> Any:
    """The same description, of a data set in memory."""
    features = getattr(dataset, "features", None)
    return features.to_dict() if features and hasattr(features, "to_dict") else None


def with_class_names(value: Any, feature: Any) -> Any:
    """A row or a cell in which the value of each `ClassLabel` knows the names of its classes."""
    if isinstance(feature, list) and feature:  # an older spelling of a list
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        number = value.tolist() if hasattr(value, "tolist") else value
        return ClassNumber(number, feature["names"]) if type(number) is int else value
    if isinstance(value, list):
        return [with_class_names(item, feature.get("feature")) for item in value]
    if isinstance(value, dict):
        return {name: with_class_names(cell, feature.get(name)) for name, cell in value.items()}
    return value
