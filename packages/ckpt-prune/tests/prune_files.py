"""Checkpoints written without torch, and the command line run in process."""

import json
import random
from dataclasses import dataclass

from ckpt_prune import cli
from ckpt_run.model.shards import plan_shards, write_index
from manifest_common.model.headers import TensorSpec, encode_header

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 6,
    "tie_word_embeddings": False,
}


def llama_shapes(depth=6, vocab=50):
    layer = {
        "input_layernorm": (8,),
        "post_attention_layernorm": (8,),
        "self_attn.q_proj": (8, 8),
        "self_attn.k_proj": (4, 8),
        "self_attn.v_proj": (4, 8),
        "self_attn.o_proj": (8, 8),
        "mlp.gate_proj": (12, 8),
        "mlp.up_proj": (12, 8),
        "mlp.down_proj": (8, 12),
    }
    shapes = {"model.embed_tokens": (vocab, 8), "model.norm": (8,), "lm_head": (vocab, 8)}
    shapes |= {f"model.layers.{i}.{k}": v for i in range(depth) for k, v in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_checkpoint(folder, config=LLAMA, shapes=None, shard_bytes=10**12, hollow=False):
    """`hollow` leaves the data as a hole in a sparse file, so that only the header takes space."""
    folder.mkdir(parents=True, exist_ok=True)
    specs = (
        [TensorSpec(name, "BF16", shape)] for name, shape in (shapes or llama_shapes()).items()
    )
    shards, noise = plan_shards(specs, shard_bytes), random.Random(0)
    for name, tensors in shards.items():
        size = sum(tensor.nbytes for tensor in tensors)
        with (folder / name).open("wb") as file:
            file.write(encode_header(tensors, {"format": "pt"}))
            if hollow:
                file.truncate(file.tell() + size)
            else:
                file.write(noise.randbytes(size))
    write_index(folder, shards)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, without=(), **changes):
    config = {k: v for k, v in config_of(folder).items() if k not in without} | changes
    (folder / "config.json").write_text(json.dumps(config))


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def error(self, code=1):
        """The one line of a refusal."""
        assert self.code == code, self.err
        lines = [line for line in self.err.splitlines() if "the total is unknown" not in line]
        assert len(lines) == 1 and lines[0].startswith("error: "), self.err
        assert "unexpected" not in self.err
        return self.err


def run(capsys, *args):
    capsys.readouterr()
    code = cli.main([str(arg) for arg in args])
    return Finished(code, *capsys.readouterr())
