"""The command line."""

from collections.abc import Sequence

import typer

from ckpt_run.asking.command_line import bar, subcommand
from ckpt_run.asking.common import Json
from coreml_to_coreai.options import Convert
from manifest_common.terminal import command, console

_EXAMPLE = "coreml-to-coreai convert bundle -o bundle-ai"

app = typer.Typer(
    **command.app_settings(
        "Translate a Core ML bundle to a Core AI asset, and check it on Apple's runtime.", _EXAMPLE
    )
)


@app.callback()
def _group() -> None:
    pass  # or Typer would make its one command the whole program


@subcommand(
    app,
    _EXAMPLE,
    "coreml-export-llm export small -o bundle | coreml-to-coreai convert - -o bundle-ai",
    "coreml-to-coreai convert audio.mlpackage --data features.npz -o audio-ai",
)
def convert(asked: Convert, as_json: Json = False) -> None:
    """Translate a bundle or a package, with the same weights."""
    from coreml_to_coreai.commands import converting

    manifest = converting.convert(**vars(asked))
    results = manifest.results
    summary = {
        "asset": results["asset"],
        "size": f"{results['asset_bytes'] / results['package_bytes']:.1%} of the source package",
        "needs": results["minimum_os"],
    }
    console.print_manifest(manifest, summary, as_json)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(app, "coreml-to-coreai", argv, bar)
