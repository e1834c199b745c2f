"""Record the recurrences of linear-attention and state-space layers as loops over any number of tokens.

transformers has a few kernels for them, which all architectures share by name. Each loops in Python, which would fix
the length, or pads to chunks, which would make every single token cost a whole chunk.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from freezecli.formats.exported._torch import SCAN
from freezecli.formats.python.hub.patching import replacing

Step = Callable[..., list[Tensor]]


@contextlib.contextmanager
def as_loops(model: nn.Module, cache: Any) -> Iterator[None]:
    """Outside a capture, the kernels stay transformers' own where they can, so that a file is held to those."""
    replacements: dict[str, Any] = {"mamba_selective_scan": functools.partial(_selective_scan, _states_read(cache))}
    if torch.compiler.is_exporting():
        replacements["torch_chunk_gated_delta_rule"] = _delta_rule
        replacements["chunk_kimi_delta_attention"] = _delta_rule
        replacements["mamba2_chunk_scan"] = _state_space_scan
        if any(hasattr(layer, "conv_states") for layer in cache.layers):
            replacements["create_recurrent_attention_mask"] = _mask_of_new_tokens
    try:
        with replacing(model, replacements):
            yield
    finally:
        del cache.get_recurrent_state


def _states_read(cache: Any) -> list[Tensor]:
    """The list will hold the state that the running layer has read."""
    states: list[Tensor] = []
    read = cache.get_recurrent_state

    def noting(*args: Any, **kwargs: Any) -> Tensor | None:
        state: Tensor | None = read(*args, **kwargs)
        states[:] = [] if state is None else [state]
        return state

    cache.get_recurrent_state = noting
    return states


def _mask_of_new_tokens(inputs_embeds: Tensor, attention_mask: Tensor | None, **_: Any) -> Tensor | None:
    """transformers takes a single token never to be padding, by a branch that a capture would leave out."""
    if attention_mask is None:
        return None
    mask = attention_mask[:, -inputs_embeds.shape[1] :]
    return torch.where(torch.ones_like(mask).sum(1, keepdim=True) == 1, 1, mask)


def _over_tokens(step: Step, state: Tensor, sequences: Sequence[Tensor], *operands: Tensor) -> tuple[Tensor, Tensor]:
    """The results for all tokens, and the last state. The sequences' second axis is that of the tokens."""
    rows = [sequence.transpose(0, 1).contiguous() for sequence in sequences]
    if torch.compiler.is_exporting():
        state, results = SCAN(step, [state.contiguous()], rows, operands)
        return results.transpose(0, 1), state
    turns = []
    for token in zip(*rows, strict=True):
        state, result = step(state, *token, *operands)
        turns.append(result)
    return torch.stack(turns, 1), state


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The state is [batch, heads, key width, value width]. It decays by head, or by each entry of a key."""
    if use_qk_l2norm_in_kernel:
        query = _of_unit_length(query)
        key = _of_unit_length(key)
    query = query * query.shape[-1] ** -0.5
    if (sharing := value.shape[2] // key.shape[2]) > 1:
        query = query.repeat_interleave(sharing, dim=2)
        key = key.repeat_interleave(sharing, dim=2)
    decay = g.exp()[..., None]
    if decay.dim() == key.dim():
        decay = decay[..., None]
    sequences = [query[..., None, :], key[..., None, :], value[..., None, :], decay, beta[..., None, None]]
    results, state = _over_tokens(_delta_step, initial_state, sequences)
    return results[..., 0, :], state


def _of_unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def _delta_step(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor) -> list[Tensor]:
    state = state * decay
    correction = (value - key @ state) * rate
    state = state + key.transpose(-1, -2) * correction
    return [state, query @ state]


def _state_space_step(state: Tensor, x: Tensor, dt: Tensor, write: Tensor, read: Tensor, rates: Tensor) -> list[Tensor]:
    state = state * (dt * rates).exp() + x * dt * write
    return [state, state @ read]


def _state_space_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    initial_states: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, torch.inf),
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Mamba-2. The state is [batch, heads, width, state size]."""
    dt = _time_steps(dt, dt_bias, dt_softplus)
    # transformers limits the steps of several tokens, and not that of a single one.
    is_single = torch.ones_like(dt[:1, :, :1]).sum() == 1
    dt = torch.where(is_single, dt, dt.clamp(*dt_limit))
    sharing = hidden_states.shape[2] // B.shape[2]
    write = B.repeat_interleave(sharing, dim=2)[..., None, :]
    read = C.repeat_interleave(sharing, dim=2)[..., None]
    sequences = [hidden_states[..., None], dt[..., None, None], write, read]
    results, state = _over_tokens(_state_space_step, initial_states, sequences, A[:, None, None])
    results = results[..., 0]
    if D is not None:
        results = results + D[..., None] * hidden_states
    return results.contiguous(), state


def _selective_scan(
    states: list[Tensor],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Mamba. The state is [batch, width, state size], and the tokens are on the last axis.

    transformers' kernel is not handed the state, so it forgets the past when it gets several tokens. This one goes on.
    """
    if not states:
        states.append(hidden_states.new_zeros(hidden_states.shape[0], *A.shape))
    elif states[0].dim() > hidden_states.dim():
        states[:] = states[0].unbind(1)
    x = hidden_states.transpose(1, 2)
    dt = _time_steps(dt.transpose(1, 2), delta_bias, delta_softplus)
    sequences = [x[..., None], dt[..., None], B.transpose(1, 2)[..., None, :], C.transpose(1, 2)[..., None]]
    results, state = _over_tokens(_state_space_step, states.pop(0), sequences, A)
    results = results[..., 0]
    if D is not None:
        results = results + D * x
    results = results.transpose(1, 2)
    if z is not None:
        results = results * functional.silu(z)
    return results, state


def _time_steps(dt: Tensor, bias: Tensor | None, is_softened: bool) -> Tensor:
    if bias is not None:
        dt = dt + bias
    if is_softened:
        return functional.softplus(dt)
    return dt
