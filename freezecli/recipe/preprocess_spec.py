"""Parse --preprocess, as in `image:uint8,nhwc,mean=0.5/0.4/0.3,std=0.2/0.25/0.3`."""

import math
from dataclasses import dataclass

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean

HINT = "Write it as in image:uint8,nhwc,mean=0.485/0.456/0.406,std=0.229/0.224/0.225. Each word is optional."


@dataclass(frozen=True)
class PreprocessSpec:
    name: str
    is_uint8: bool = False
    is_channels_last: bool = False
    # One for each channel, or one for all.
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


def parse_preprocess_spec(text: str) -> PreprocessSpec:
    name, _, rest = text.partition(":")
    if not name.strip() or "," in name or "=" in name:
        raise UsageError(f"--preprocess '{text}' does not begin with the name of an input", HINT)
    words: dict[str, str] = {}
    for word in filter(str.strip, rest.lower().split(",")):
        key, has_value, value = (part.strip() for part in word.partition("="))
        if key not in (("mean", "std") if has_value else ("uint8", "nhwc")):
            nearest = did_you_mean(key, ["uint8", "nhwc", "mean=", "std="])
            raise UsageError(f"--preprocess has no word '{word.strip()}'", f"{nearest}{HINT}")
        if key in words:
            raise UsageError(f"--preprocess has '{key}' twice", HINT)
        words[key] = value
    mean = _numbers("mean", words.get("mean", "0"))
    std = _numbers("std", words.get("std", "1"))
    if min(std) <= 0:
        raise UsageError("--preprocess needs a std above 0", HINT)
    if max(mean) > 1 or max(std) > 1:
        hint = "They apply after the division by 255. Divide them by 255 too."
        raise UsageError("--preprocess has a mean or a std above 1", hint)
    return PreprocessSpec(name.strip(), "uint8" in words, "nhwc" in words, mean, std)


def _numbers(key: str, text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split("/")))
    except ValueError as error:
        raise UsageError(f"--preprocess cannot take {key}={text}", HINT) from error
    if not all(map(math.isfinite, numbers)):
        raise UsageError(f"--preprocess cannot take {key}={text}", HINT)
    return numbers
