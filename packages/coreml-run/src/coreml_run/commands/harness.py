"""A package for lm-evaluation-harness. Importing this registers `coreml` and `checkpoint`."""

from typing import Any

from lm_eval.api.registry import model_registry

from ckpt_run.harness import SessionLM, usable_device
from ckpt_run.harness import run_harness as run_harness
from coreml_run.engine.backends import load
from coreml_run.feeding.session import Session
from coreml_run.feeding.tokenizing import text_encoder
from coreml_run.mlpackage.package import open_package
from manifest_common import UsageError
from manifest_common.artifacts.inputs import resolve_path


class PackageLM(SessionLM):
    """`tokenizer` names a model, for a package that has none beside it or in its lineage."""

    def __init__(
        self,
        pretrained: str = "",
        tokenizer: str | None = None,
        function: str | None = None,
        backend: str = "torch",
        device: str = "cpu",
        compute_units: str = "auto",
        **options: Any,
    ) -> None:
        if not pretrained:
            raise UsageError("name the bundle: --model_args pretrained=BUNDLE")
        package = open_package(resolve_path(str(pretrained)))
        own = text_encoder(package, tokenizer).tokenizer
        runner = load(
            package,
            function,
            backend=backend,
            device=usable_device(device),
            compute_units=compute_units,
            every_token=True,
        )
        super().__init__(Session(runner), own, **options)


model_registry.register("coreml")(PackageLM)
