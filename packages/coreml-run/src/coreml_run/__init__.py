"""Run, compare and inspect Core ML programs on any operating system."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from coreml_run.apple import import_coremltools as import_coremltools
    from coreml_run.backends import Runner as Runner
    from coreml_run.backends import check_backend as check_backend
    from coreml_run.backends import load as load
    from coreml_run.comparison import Comparison as Comparison
    from coreml_run.comparison import compare as compare
    from coreml_run.errors import InputError as InputError
    from coreml_run.errors import PackageError as PackageError
    from coreml_run.errors import RunError as RunError
    from coreml_run.inspection import Inspection as Inspection
    from coreml_run.inspection import inspect_package as inspect_package
    from coreml_run.layout import Bundle as Bundle
    from coreml_run.layout import read_bundle as read_bundle
    from coreml_run.metrics import CosineMetrics as CosineMetrics
    from coreml_run.metrics import LogitMetrics as LogitMetrics
    from coreml_run.metrics import cosine as cosine
    from coreml_run.metrics import kl_divergence as kl_divergence
    from coreml_run.model import Model as Model
    from coreml_run.package import Package as Package
    from coreml_run.package import open_package as open_package
    from coreml_run.prediction import predict as predict
    from coreml_run.samples import read_samples as read_samples
    from coreml_run.session import Session as Session
    from coreml_run.session import run_row as run_row
    from coreml_run.share import int8_share as int8_share
    from coreml_run.share import multiply_adds as multiply_adds
    from coreml_run.state import State as State
    from coreml_run.tokens import TokenLayout as TokenLayout
    from coreml_run.tokens import takes_tokens as takes_tokens
    from coreml_run.tokens import token_layout as token_layout
    from coreml_run.tracing import find_overflows as find_overflows

_EXPORTS = {
    "Bundle": "layout",
    "Comparison": "comparison",
    "CosineMetrics": "metrics",
    "InputError": "errors",
    "Inspection": "inspection",
    "LogitMetrics": "metrics",
    "Model": "model",
    "Package": "package",
    "PackageError": "errors",
    "RunError": "errors",
    "Runner": "backends",
    "Session": "session",
    "State": "state",
    "TokenLayout": "tokens",
    "check_backend": "backends",
    "compare": "comparison",
    "cosine": "metrics",
    "find_overflows": "tracing",
    "import_coremltools": "apple",
    "inspect_package": "inspection",
    "int8_share": "share",
    "kl_divergence": "metrics",
    "load": "backends",
    "multiply_adds": "share",
    "open_package": "package",
    "predict": "prediction",
    "read_bundle": "layout",
    "read_samples": "samples",
    "run_row": "session",
    "takes_tokens": "tokens",
    "token_layout": "tokens",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
