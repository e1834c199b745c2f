"""The source code of random small models, so that each can be scripted, traced or exported.

A model takes floats `x`, integers `n` and a padding `mask`, all [batch, length]. In a template, `{e}` and `{f}` are
floats, `{i}` and `{j}` integers and `{m}` a mask. `{e}` is exact: no rounding has touched it. Only such a value goes
where an error in the last bit could change the result by much.
"""

EXACT = [
    *("-{e}", "{e}.abs()", "{e}.floor()", "{e}.round()", "{e}.sign()", "{e}.trunc()", "{e} % 2.5", "{e}.fmod(-0.7)"),
    *("{e} // 0.3", "{e}.clamp(min=0.25)", "{e}.clamp(-1.0, 2.0)", "{e}.relu()", "{e}.flip(1)", "{e}.roll(3, 1)"),
    *("torch.where({m}, {e}, {e2})", "torch.maximum({e}, {e2})", "{e}.masked_fill({m}, -1.5)", "{e}.sort(1)[0]"),
    *("{e}.amax(1, keepdim=True).expand_as(x)", "{e}.min(0, keepdim=True)[0].expand_as(x)", "{e}.tril(1)"),
    *("{e}.gather(1, {i} % x.size(1))", "{e}.roll(x.size(1) // 2, 1)", "({i} % 7).to(x.dtype)"),
    "F.max_pool1d({e}.masked_fill({m}, -math.inf).unsqueeze(1), 3, 1, 1).squeeze(1).nan_to_num(0.0, 0.0, 0.0)",
    "({e}.abs() + 1).log2().floor()",
    "torch.cat([{e}[:, 1:], {e}[:, :1]], 1)",
]
ROUNDED = [
    *("{e}.abs().log1p()", "{e}.clamp(max=5.0).expm1()", "F.logsigmoid({e})", "torch.logaddexp({e}, {e2})"),
    *("{e}.logcumsumexp(1)", "{e}.softmax(1)", "{e}.log_softmax(0)", "{e} - 1700000001.0", "{e}.abs().sqrt()"),
    *("{f}.tanh()", "{f}.abs() + {f2}.abs()", "{f}.tanh() * {f2}", "{f}.abs().cumsum(1)", "{f} / x.size(1)"),
    *("{f}.abs().mean(1, keepdim=True).expand_as(x)", "torch.hypot({f}, {f2})", "{f} * {m}", "{f}.tanh().sigmoid()"),
    *("{e}.logsumexp(1, keepdim=True).expand_as(x)", "F.normalize({f}, dim=1)", "{f}.tanh().square()"),
    "self.out(self.embed({f}.tanh().unsqueeze(2)).tanh()).squeeze(2)",
    "(self.table({i} % 11) * {m}.unsqueeze(2)).sum(2)",
    "self.attend({f}, ~{m}[:, None, None, :])",
    "self.attend({f}, ~{m}[:, None, None, :] & torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril())",
    "self.attend({f}, torch.zeros_like(x).masked_fill({m}, -math.inf)[:, None, None, :])",
    "torch.zeros_like(x).scatter_reduce(1, {i} % x.size(1), {e}.abs(), 'mean', include_self=False)",
    "torch.zeros_like(x).scatter_add(1, {i} % x.size(1), {f}.abs())",
    "{f}.abs()[{m}].sum() + {f2}.abs()",
    "{e}.abs()[{m}].mean().nan_to_num(1.0) + {f2}.abs()",
]
# onnxruntime has no float64 kernels for these.
ROUNDED_FLOAT32 = [
    *("torch.atan2({e}, {e2})", "F.gelu({f}.tanh())", "F.softplus({f}.tanh())", "{e}.erfc()"),
    "self.conv({f}.tanh().unsqueeze(1)).squeeze(1)",
]
INTEGERS = [
    *("{i} // 1000", "torch.div({i}, -7, rounding_mode='trunc')", "{i} % -13", "{i}.fmod(9)", "{i}.abs()", "{i} - {j}"),
    *("({i} % 100003) * ({j} % 1000003)", "({i} // 64).sum(1, keepdim=True).expand_as(n)", "({i} // 64).cumsum(1)"),
    *("{m}.long().cumsum(1) - 1", "({i} % 5) ** 9", "{i}.clamp(min=0)", "{i}.amax(1, keepdim=True).expand_as(n)"),
    *("torch.where({m}, {i}, {j})", "{e}.argmax(1, keepdim=True).expand_as(n)", "{e}.clamp(-1e6, 1e6).long()"),
    *("{i} + torch.arange(n.size(1))", "{i} // ({j}.abs() % 50 + 1)", "{i} & 1023", "torch.minimum({i}, {j})"),
]
MASKS = [
    *("~{m}", "{e} > 0.5", "{e} == {e2}", "{i} % 2 == 0", "{m} & {m2}", "{i} > 16777217", "{m}.flip(1)"),
    *("{m}.any(1, keepdim=True).expand_as(mask)", "{m} | ({e}[{m2}] > 0).all()", "{e}.isnan() | ({i} < {j})"),
]
# These change the shape, and only give results.
ENDINGS = [
    *("{f}[{m}]", "{f}[:, ::2]", "{f}[:, -3:]", "{f}[:, : x.size(1) // 2]", "{f}.flatten().unsqueeze(0)"),
    *("{f}.squeeze(0)", "{f}.abs().sum(1)", "{m}.nonzero()", "{e}.topk(1, 1)[0]", "{f}.t().repeat(2, 1)"),
    *("torch.cat([part.tanh() for part in {f}.split(4, 1)], 1)", "{f}.chunk(2, 1)[0]", "F.pad({f}, [2, 1])"),
    "F.pad({f}, [0, -x.size(1) % 4]).reshape(x.size(0), -1, 4).abs().mean(2)",
    "F.interpolate({f}.unsqueeze(1), scale_factor=1.7)",
    "F.interpolate({f}.unsqueeze(1), size=[22])",
    "F.adaptive_avg_pool1d({f}.abs().unsqueeze(1), 3)",
    "F.adaptive_max_pool1d({f}.unsqueeze(1), 1)",
    "{f} if x.size(1) > 6 else -{f}",
    "{f}.abs().sum(1) + 1 if x.size(1) == 0 else {f}.abs().sum(1)",
    "{f}.abs().sum(0) / max(x.size(0), 1)",
    "{m}.any(1).long() + {m}.all()",
    "F.max_pool1d(self.embed({e}.tanh().unsqueeze(2)), 2)",
]
ENDINGS_FLOAT32 = [
    "F.interpolate({f}.abs().unsqueeze(1), scale_factor=2.3, mode='linear')",
    "F.avg_pool1d({f}.abs().unsqueeze(1), 2, 2, 1)",
]
MODULE = """
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Linear(1, 4), nn.Linear(4, 1)
        self.table, self.conv = nn.Embedding(11, 4), nn.Conv1d(1, 1, 3, padding=1)

    def attend(self, x: Tensor, visible: Tensor) -> Tensor:
        heads = self.embed(x.tanh().unsqueeze(2)).unsqueeze(1)
        return F.scaled_dot_product_attention(heads, heads, heads.exp(), visible).sum(3).squeeze(1)

    def forward(self, x: Tensor, n: Tensor, mask: Tensor):
{body}
"""


def random_source(random, is_float32):
    exact, rounded, integers, masks = ["x"], [], ["n"], ["mask"]
    kinds = [
        (exact, EXACT),
        (rounded, ROUNDED + ROUNDED_FLOAT32 * is_float32),
        (integers, INTEGERS),
        (masks, MASKS),
    ]

    def filled(template):
        pools = {"e": exact, "f": exact + rounded, "m": masks}
        names = {key + suffix: random.choice(pool) for key, pool in pools.items() for suffix in ("", "2")}
        return template.format(**names, i=random.choice(integers), j=random.choice(integers))

    lines = []
    for number in range(random.randint(2, 5)):
        [(pool, templates)] = random.choices(kinds, weights=(3, 4, 2, 1))
        lines.append(f"v{number} = {filled(random.choice(templates))}")
        pool.append(f"v{number}")
    ending = filled(random.choice(ENDINGS + ENDINGS_FLOAT32 * is_float32))
    lines.append(f"return {', '.join(f'v{number}' for number in range(len(lines)))}, ({ending})")
    return MODULE.format(body="\n".join(f"        {line}" for line in lines))
