"""A palette checkpoint for the Neural Engine, through export and the tools that follow it."""

from shell import attempt, sh_json


def test_palettes_to_parts(world):
    script = """
        ckpt-prune prune $M --layers 2 -o short \\
          | torchao-ckpt quantize - --type palette --target neural-engine --bits 6 \\
              --samples 4 --max-total-kl none -o six \\
          | coreml-export-llm export - --interface anemll --context 64 --max-total-kl none -o phone
    """
    checks = {check["name"]: check["value"] for check in sh_json(script, world)["checks"]}
    assert checks["rule_violations"] == 0 and checks["kl"] < 1e-3
    assert len(list(world.glob("phone/*_lut6*.mlpackage"))) == 3
    refused = attempt("coreml-w8a8 quantize phone -o w8a8", world)
    assert refused.returncode == 1 and "--weights int8" in refused.stderr
