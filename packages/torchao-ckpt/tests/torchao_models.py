"""A model that is not from transformers, and ways to run the command."""

import json

import torch
import transformers
from ckpt_models import roughen, token_ids
from safetensors import safe_open
from torch import nn

from torchao_ckpt import cli

EIGHT_BIT = ["int8-weight-only", "int8-dynamic", "float8-weight-only", "float8-dynamic"]
ALL_TYPES = [*EIGHT_BIT, "int4-weight-only"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn = nn.ModuleDict({name: nn.Linear(width, width) for name in ("wq", "wo")})
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.attention_adaln = nn.Linear(width, width)

    def forward(self, x):
        return x + self.mlp(self.attn["wo"](self.attn["wq"](x))) * self.attention_adaln(x).sigmoid()


class Speech(nn.Module):
    """Not from transformers: blocks under a custom name, and a parameter name with no dot."""

    def __init__(self, width=32):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.text_encoder = nn.ModuleDict(
            {"text_embedding": nn.Embedding(16, width), "blocks": nn.Sequential(Block(width))}
        )
        self.out_proj = nn.Linear(width, 16)

    def forward(self, ids):
        hidden = self.text_encoder["blocks"](self.text_encoder["text_embedding"](ids % 16))
        return self.out_proj(hidden * self.gain)


SPEECH_CORE = [f"text_encoder.blocks.0.{name}" for name in ("attn.wq", "attn.wo", "mlp.0")]


def speech(dtype=torch.bfloat16, width=32):
    torch.manual_seed(0)
    return roughen(Speech(width)).to(dtype)


@torch.no_grad()
def outputs(model):
    result = model(token_ids())
    return (result if isinstance(result, torch.Tensor) else result[0]).float()


def relative_error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def read_file(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118


def from_pretrained(folder, model_class=transformers.AutoModelForCausalLM):
    """Load as a user without this package would, and require that every weight arrived."""
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model


def run(capsys, *args):
    """The exit code, the JSON on stdout, and stderr."""
    capsys.readouterr()
    code = cli.main([str(arg) for arg in args])
    out, err = capsys.readouterr()
    return code, json.loads(out) if out else None, err
