"""Compare sentences by their MiniLM embeddings: python examples/minilm.py "one" "another" ..."""

import argparse

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn.functional import gelu, normalize, scaled_dot_product_attention

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, HEADS, MAX_TOKENS = 384, 12, 256
RENAMED = {
    "embeddings.LayerNorm": "norm",
    "embeddings.word_embeddings": "words",
    "embeddings.position_embeddings": "positions",
    "embeddings.token_type_embeddings": "kinds",
    "encoder.layer": "layers",
    "attention.self.": "",
    "attention.output.dense": "mix",
    "attention.output.LayerNorm": "mix_norm",
    "intermediate.dense": "up",
    "output.dense": "down",
    "output.LayerNorm": "down_norm",
}


class Layer(nn.Module):
    def __init__(self):
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mix_norm, self.down_norm = (nn.LayerNorm(WIDTH, eps=1e-12) for _ in range(2))

    def forward(self, x, lengths):
        q, k, v = (
            project(x).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = scaled_dot_product_attention(q, k, v, lengths=lengths).swapaxes(1, 2)
        x = self.mix_norm(x + self.mix(mixed.reshape(x.shape)))
        return self.down_norm(x + self.down(gelu(self.up(x))))


class MiniLM(nn.Module):
    def __init__(self, layers=6, vocabulary=30522):
        self.words = nn.Embedding(vocabulary, WIDTH)
        self.positions, self.kinds = nn.Embedding(512, WIDTH), nn.Embedding(2, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, eps=1e-12)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, tokens, lengths):
        """A unit vector for each row of `tokens[batch, time]`, from its first `lengths[row]`."""
        time = tokens.shape[1]
        x = self.norm(self.words(tokens) + self.kinds.weight[0] + self.positions.weight[:time])
        for layer in self.layers:
            x = layer(x, lengths)
        is_real = lg.arange(time, device=x.device) < lengths[:, None]
        return normalize(lg.where(is_real[..., None], x, 0).sum(1))


def from_bert(state):
    """The weights that this model uses, under its names for them."""
    for old, new in RENAMED.items():
        state = {key.replace(old, new): value for key, value in state.items()}
    return {key: x for key, x in state.items() if not key.startswith(("pooler", "embeddings"))}


def embed(sentences):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    model = MiniLM()
    model.load_state_dict(from_bert(lg.load(hf_hub_download(REPOSITORY, "model.safetensors"))))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(sentences)
    lengths = [sum(row.attention_mask) for row in rows]
    return model(lg.asarray([row.ids for row in rows]), lg.asarray(lengths))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="+")
    sentences = parser.parse_args().sentences
    vectors = embed(sentences)
    for similarities, sentence in zip((vectors @ vectors.T).tolist(), sentences):
        print(*(f"{similarity:5.2f}" for similarity in similarities), "", sentence)


if __name__ == "__main__":
    main()
