"""The stages of sentence-transformers that can follow a transformer.

Each takes the keys of its config.json, names its weights as that library does, and adds to one dictionary of features.
They are written out because that library's own let a tensor's values steer Python, which cannot be captured.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Features = dict[str, Tensor]
TOKENS, SENTENCE, SCORES = "token_embeddings", "sentence_embedding", "scores"
MASK, PROMPT_LENGTH = "attention_mask", "prompt_length"
# The layers' results, stacked. A transformer gives them if its config has `output_hidden_states`.
ALL_LAYERS = "all_layer_embeddings"
# Older configs have a flag for each mode. The results are joined in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
SMALLEST_COUNT = 1e-9


class Pooling(nn.Module):
    def __init__(
        self,
        embedding_dimension: int = 0,
        pooling_mode: str | Sequence[str] | None = None,
        include_prompt: bool = True,
        **flags: bool,
    ) -> None:
        super().__init__()
        if unknown := sorted(flags.keys() - POOLING_FLAGS.keys()):
            raise ValueError(f"its setting '{unknown[0]}' is unknown")
        if pooling_mode is None:
            self.modes = [mode for flag, mode in POOLING_FLAGS.items() if flags.get(flag)] or ["mean"]
        elif isinstance(pooling_mode, str):
            self.modes = [pooling_mode]
        else:
            self.modes = list(pooling_mode)
        if unknown := sorted(set(self.modes) - set(POOLING_FLAGS.values())):
            raise ValueError(f"its mode '{unknown[0]}' is unknown")
        self.include_prompt = include_prompt

    def forward(self, features: Features) -> Features:
        tokens = features[TOKENS]
        mask = features.get(MASK, torch.ones_like(tokens[..., 0])).to(tokens.dtype)
        # Counted from the first token that is not padding.
        positions = torch.arange(mask.shape[1], device=mask.device) - mask.argmax(1, keepdim=True)
        if not self.include_prompt:
            mask = mask * (positions >= features[PROMPT_LENGTH])
        return {SENTENCE: torch.cat([_pool(mode, tokens, mask, positions) for mode in self.modes], -1)}


def _pool(mode: str, tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    if mode == "cls":
        return _token_at(tokens, mask.argmax(1))
    if mode == "lasttoken":
        return _token_at(tokens * mask[..., None], mask.shape[1] - 1 - mask.flip(1).argmax(1))
    if mode == "max":
        return tokens.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    weights = mask
    if mode == "weightedmean":
        weights = mask * (positions + 1)
    total = (tokens * weights[..., None]).sum(1)
    count = weights.sum(1, keepdim=True).clamp_min(SMALLEST_COUNT)
    if mode == "mean_sqrt_len_tokens":
        return total / count.sqrt()
    return total / count


def _token_at(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.gather(1, places[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]


class Dense(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation_function: str = "torch.nn.Tanh",
        module_input_name: str = SENTENCE,
        module_output_name: str | None = None,
        use_residual: bool = False,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation_function = _activation_named(activation_function)
        self.residual: nn.Module | None = None
        if use_residual and in_features == out_features:
            self.residual = nn.Identity()
        elif use_residual:
            self.residual = nn.Linear(in_features, out_features, bias=False)
        self.input_name = module_input_name
        self.output_name = module_output_name or module_input_name

    def forward(self, features: Features) -> Features:
        given = features[self.input_name]
        result = self.activation_function(self.linear(given))
        if self.residual is not None:
            result = result + self.residual(given)
        return {self.output_name: result}


def _activation_named(name: str) -> nn.Module:
    """Nothing is imported, since the name comes from a file."""
    cls = getattr(nn, name.rpartition(".")[2], None)
    if not (name.startswith("torch.nn.") and isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ValueError(f"its activation {name} is none of torch.nn's")
    return cls()


class Normalize(nn.Module):
    def __init__(self, module_input_name: str = SENTENCE, module_output_name: str | None = None) -> None:
        super().__init__()
        self.input_name = module_input_name
        self.output_name = module_output_name or module_input_name

    def forward(self, features: Features) -> Features:
        if self.input_name not in features:
            return {}
        return {self.output_name: nn.functional.normalize(features[self.input_name], dim=-1)}


class LayerNorm(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)

    def forward(self, features: Features) -> Features:
        return {SENTENCE: self.norm(features[SENTENCE])}


class Dropout(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()

    def forward(self, features: Features) -> Features:
        return {}


class WeightedLayerPooling(nn.Module):
    def __init__(self, embedding_dimension: int, num_hidden_layers: int = 12, layer_start: int = 4) -> None:
        super().__init__()
        self.layer_start = layer_start
        self.layer_weights = nn.Parameter(torch.ones(num_hidden_layers + 1 - layer_start))

    def forward(self, features: Features) -> Features:
        if ALL_LAYERS not in features:
            return {}
        weighted = features[ALL_LAYERS][self.layer_start :] * self.layer_weights[:, None, None, None]
        return {TOKENS: weighted.sum(0) / self.layer_weights.sum()}


class SpladePooling(nn.Module):
    def __init__(
        self,
        pooling_strategy: str = "max",
        activation_function: str = "relu",
        embedding_dimension: int | None = None,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        if pooling_strategy not in ("max", "sum") or activation_function not in ("relu", "log1p_relu"):
            raise ValueError(f"'{pooling_strategy}' of '{activation_function}' is unknown")
        self.takes_largest = pooling_strategy == "max"
        self.saturates_twice = activation_function == "log1p_relu"

    def forward(self, features: Features) -> Features:
        scores = (features[TOKENS] * features[MASK][..., None]).relu().log1p()
        if self.saturates_twice:
            scores = scores.log1p()
        if self.takes_largest:
            return {SENTENCE: scores.amax(1)}
        return {SENTENCE: scores.sum(1)}


class LogitScore(nn.Module):
    """How much a language model prefers one answer to another, as a reranker's score."""

    def __init__(
        self, true_token_id: int, false_token_id: int | None = None, module_input_name: str = "causal_logits"
    ) -> None:
        super().__init__()
        self.true_token = true_token_id
        self.false_token = false_token_id
        self.input_name = module_input_name

    def forward(self, features: Features) -> Features:
        logits = features[self.input_name][:, -1]
        scores = logits[:, self.true_token]
        if self.false_token is not None:
            scores = scores - logits[:, self.false_token]
        return {SCORES: scores[:, None]}


class Truncation(nn.Module):
    """`truncate_dim`, which that library applies after all stages."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, features: Features) -> Features:
        return {SENTENCE: features[SENTENCE][..., : self.width]}


STAGES: dict[str, type[nn.Module]] = {
    cls.__name__: cls
    for cls in (Pooling, Dense, Normalize, LayerNorm, Dropout, WeightedLayerPooling, SpladePooling, LogitScore)
}
