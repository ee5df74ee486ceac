"""Run, compare and inspect Core ML programs on any operating system."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from ckpt_run.measuring.task_metrics import TaskMetric as TaskMetric
    from ckpt_run.metrics import CosineMetrics as CosineMetrics
    from ckpt_run.metrics import LogitMetrics as LogitMetrics
    from ckpt_run.metrics import cosine as cosine
    from ckpt_run.metrics import kl_divergence as kl_divergence
    from coreml_run.analysis.share import int8_share as int8_share
    from coreml_run.analysis.share import multiply_adds as multiply_adds
    from coreml_run.analysis.tracing import find_overflows as find_overflows
    from coreml_run.commands.comparison import Comparison as Comparison
    from coreml_run.commands.comparison import compare as compare
    from coreml_run.commands.inspection import Inspection as Inspection
    from coreml_run.commands.inspection import inspect_package as inspect_package
    from coreml_run.commands.prediction import predict as predict
    from coreml_run.commands.total import CheckpointComparison as CheckpointComparison
    from coreml_run.commands.total import compare_with_checkpoint as compare_with_checkpoint
    from coreml_run.engine.backends import check_backend as check_backend
    from coreml_run.engine.backends import load as load
    from coreml_run.engine.features import check_inputs as check_inputs
    from coreml_run.engine.model import Model as Model
    from coreml_run.engine.runner import Runner as Runner
    from coreml_run.engine.state import State as State
    from coreml_run.engine.tensors import Precision as Precision
    from coreml_run.errors import PackageError as PackageError
    from coreml_run.errors import RunError as RunError
    from coreml_run.feeding.outputs import package_outputs as package_outputs
    from coreml_run.feeding.samples import read_samples as read_samples
    from coreml_run.feeding.session import Session as Session
    from coreml_run.feeding.session import row_slabs as row_slabs
    from coreml_run.feeding.session import run_row as run_row
    from coreml_run.feeding.tokens import TokenLayout as TokenLayout
    from coreml_run.feeding.tokens import takes_tokens as takes_tokens
    from coreml_run.feeding.tokens import token_layout as token_layout
    from coreml_run.mlpackage.apple import import_coremltools as import_coremltools
    from coreml_run.mlpackage.layout import Bundle as Bundle
    from coreml_run.mlpackage.layout import read_bundle as read_bundle
    from coreml_run.mlpackage.package import Package as Package
    from coreml_run.mlpackage.package import open_package as open_package
    from manifest_common.errors import InputError as InputError

__all__, __getattr__ = lazy_exports(__name__)
