"""A client that knows an anemll bundle only through meta.yaml, as ANEMLL's own do."""

import numpy as np
import yaml

import coreml_run


class Client:
    """`filler` pads a batch. `slack` opens that many positions too many when decoding."""

    def __init__(self, folder, filler=0, slack=0, load=coreml_run.load):
        self.filler, self.slack = filler, slack
        self.meta = meta = yaml.safe_load((folder / "meta.yaml").read_text())
        self.given = given = meta["model_info"]["parameters"]
        self.context, self.batch = given["context_length"], given["batch_size"]

        def path(part, lut, end=""):
            bits = "" if given[lut] == "none" else f"_lut{given[lut]}"
            return folder / f"{given['model_prefix']}_{part}{bits}{end}.mlpackage"

        count = given["num_chunks"]
        chunks = [path("FFN_PF", "lut_ffn", f"_chunk_{n + 1:02}of{count:02}") for n in range(count)]
        self.paths = [path("embeddings", "lut_embeddings"), *chunks, path("lm_head", "lut_lmhead")]
        self.embeddings, self.head = (load(self.paths[end]) for end in (0, -1))
        self.chunks = {
            name: [load(chunk, name) for chunk in chunks] for name in ("prefill", "infer")
        }
        self.state = self.chunks["prefill"][0].make_state()

    def layers(self, function, ids, start, slack=0):
        hidden = self.embeddings.predict({"input_ids": np.array([ids], np.int32)})["hidden_states"]
        mask = np.triu(np.full((len(ids), self.context), -np.inf, np.float16), start + 1 + slack)
        for chunk in self.chunks[function]:
            inputs = {
                "hidden_states": hidden.astype(np.float16),
                "position_ids": np.arange(start, start + len(ids), dtype=np.int32),
                "causal_mask": mask[None, None],
                "current_pos": np.array([start], np.int32),
            }
            hidden = chunk.predict(inputs, self.state)["output_hidden_states"]
        return hidden

    def step(self, token, position):
        hidden = self.layers("infer", [token], position, self.slack)
        outputs = self.head.predict({"hidden_states": hidden.astype(np.float16)})
        parts = [outputs[f"logits{n + 1}"] for n in range(self.given["split_lm_head"])]
        assert len(outputs) == len(parts) and len({part.shape for part in parts}) == 1
        return np.concatenate(parts, -1)[0, 0]

    def logits(self, ids, prompt):
        """Those of the last of the `prompt` tokens, and of each token after it."""
        for start in range(0, prompt, self.batch):
            batch = ids[start : min(start + self.batch, prompt)]
            self.layers("prefill", batch + [self.filler] * (self.batch - len(batch)), start)
        return np.stack([self.step(ids[at], at) for at in range(prompt - 1, len(ids))])
