"""Find out how a model splits into parts, and check that they generate as it does."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.base.errors import UnsupportedError, is_out_of_memory
from freezecli.core.model import FreeAxes, Hints, Runner, Sample
from freezecli.core.pipeline import FunctionRunner
from freezecli.formats.exported._torch import expression_of
from freezecli.formats.python.capture import capture
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import accounting, caching
from freezecli.formats.python.hub.decoders import VERIFIED_STEPS
from freezecli.formats.python.hub.hub_model import Adapt, HubModel, without_cache
from freezecli.formats.python.hub.multimodal import embedding
from freezecli.formats.python.hub.multimodal.any_number import export_tower
from freezecli.formats.python.hub.multimodal.decoding import decoder_forward, needs_a_picture, speaker_of
from freezecli.formats.python.hub.multimodal.generating import (
    DECODER,
    EMBEDDING,
    TOKENS,
    Chain,
    TowerUse,
    first_positions,
    generate,
)
from freezecli.formats.python.hub.multimodal.one_by_one import table_of_sizes
from freezecli.formats.python.hub.multimodal.prompts import Prompts
from freezecli.formats.python.hub.multimodal.towers import VISION, parameters_of
from freezecli.formats.python.parts.axes import RunShapes, free_axes_of

# For each example, the numbers of each row's pictures or sounds.
NONE = ((), ())
ONE = ((5,),)
TWO_ROWS = ((3,), (4,))
# A tower is captured on three. With two, torch would take "all but the last" to be one.
THREE_IN_A_ROW = ((0, 1, 2),)
THREE_ROWS = ((0,), (1,), (2,))
# As a share of the largest logit.
TOLERANCE = 1e-3
TEXT_ALONE = "`--task text-generation` writes it for text alone."


@dataclass(frozen=True)
class Split:
    chain: Chain
    # What makes each part's `forward`, and the calls that the part gets while the model generates.
    forwards: dict[str, Adapt]
    calls: dict[str, list[Sample]]
    # Prompts, each with the tokens that follow it.
    wholes: list[Sample]


def split_model(hub: HubModel, all_prompts: Sequence[Prompts]) -> Split:
    """A tower is dear to run, so the parts are held to the model on one item here. Their files are on all examples."""
    model = hub.model
    singles = [prompts.example(ONE) for prompts in all_prompts]
    _refuse_leaving_out(hub, singles)
    uses = []
    placings = []
    features = {}
    others: list[Sample] = []
    for prompts, single in zip(all_prompts, singles, strict=True):
        tower = prompts.tower
        given = {name: single[name] for name in tower.inputs_of(model) if name in single}
        features[tower.features] = rows = tower.forward(model)(**given)[tower.features]
        placings.append(embedding.find_placing(model, hub.examples.tokenizer, tower, single, rows))
        use, examples = _use_of(hub, prompts, TowerUse(tower, list(given), rows.shape[1], False), single)
        uses.append(use)
        others += examples

    texts = []
    marks: embedding.Marks = {}
    if not needs_a_picture(model):
        texts = [all_prompts[0].example(NONE)]
        marks = embedding.find_marks(model, hub.examples.tokenizer, all_prompts[0].example(NONE[:1]))
    forwards: dict[str, Adapt] = {use.tower.part: use.tower.forward for use in uses}
    forwards[EMBEDDING] = functools.partial(embedding.embedding_forward, placings, marks)
    forwards[DECODER] = decoder_forward
    first = {name: rows if name == uses[0].tower.features else rows[:0] for name, rows in features.items()}
    embedded = forwards[EMBEDDING](model)(singles[0]["input_ids"], **first)["inputs_embeds"]
    generations = [generate(model, prompt, VERIFIED_STEPS) for prompt in (*texts, *singles)]
    chain = _chain_for(hub, uses, singles[0], embedded, generations[len(texts)].logits[0])

    split = Split(chain, forwards, {part: [] for part in forwards}, [])
    recorders = {part: _recorder(forwards[part](model), split.calls[part]) for part in forwards}
    checked = []
    for prompt, generated in zip((*texts, *singles), generations, strict=True):
        checked.append(prompt | {TOKENS: generated.sequences[:, -VERIFIED_STEPS:-1]})
        if (
            hub.measure_cache(chain.logits(recorders, checked[-1])["logits"], torch.stack(generated.logits, 1))
            > TOLERANCE
        ):
            media = " or ".join(use.tower.medium for use in uses)
            message = f"{hub.checkpoint.name} does more with {media} than put features in the places of their tokens"
            raise UnsupportedError(message, TEXT_ALONE)
    for use in uses:
        split.calls[use.tower.part][:0] = [call for prompt in others for call in use.calls(prompt)]
    for prompt in others:
        split.wholes.append(prompt | {TOKENS: checked[-1][TOKENS].repeat(len(prompt["input_ids"]), 1)})
    split.wholes.extend(reversed(checked))
    return split


def tower_axes(calls: Sequence[Sample]) -> FreeAxes:
    return free_axes_of([RunShapes([{name: value.shape for name, value in call.items()} for call in calls])])


def _refuse_leaving_out(hub: HubModel, prompts: list[Sample]) -> None:
    name = hub.checkpoint.name
    accounting.refuse_dropped_weights(name, hub.loaded, head_is_chosen=bool(hub.recipe.task))

    def run() -> None:
        for prompt in prompts:
            hub.model(**prompt, **without_cache(hub.examples))

    accounting.refuse_unread(name, hub.model, [given for prompt in prompts for given in prompt], run, None)


def _use_of(hub: HubModel, prompts: Prompts, use: TowerUse, single: Sample) -> tuple[TowerUse, list[Sample]]:
    """Also returns examples with several items."""
    two = prompts.example(TWO_ROWS)
    table = table_of_sizes(use.calls(single)[0])
    if needs_a_picture(hub.model):
        return use, [prompts.example(THREE_ROWS), two]
    has_table = table is not None and use.tower is VISION
    if has_table and not _takes_any_number(hub, use, str(table), [prompts.example(THREE_ROWS), two, single]):
        # In a batch, pictures are padded to one size. Alone, they show which axes are free.
        apart = [prompts.example([row]) for row in THREE_ROWS]
        return dataclasses.replace(use, takes_one_at_a_time=True), [*apart, two]
    return use, [prompts.example(THREE_IN_A_ROW), two]


def _takes_any_number(hub: HubModel, use: TowerUse, table: str, prompts: list[Sample]) -> bool:
    """Whether the tower can be captured so that the rows of its table of sizes stay free."""
    calls = [call for prompt in prompts for call in use.calls(prompt)]
    blueprint = hub.blueprint(use.tower.forward, Hints(calls[0], tower_axes(calls)))
    try:
        captured = capture(dataclasses.replace(blueprint, export=export_tower, spare_axes=()), for_onnx=True)
    except UnsupportedError:
        return False
    placeholders = captured.program.graph.find_nodes(op="placeholder")[-len(captured.input_names) :]
    rows = placeholders[captured.input_names.index(table)].meta["val"].shape[0]
    return not isinstance(expression_of(rows), int)


def _chain_for(hub: HubModel, uses: list[TowerUse], prompt: Sample, embedded: Tensor, wanted: Tensor) -> Chain:
    """The decoder takes only what changes its results. `wanted` are the model's own scores after the prompt."""
    model = hub.model
    step = decoder_forward(model)
    types = {name: prompt[name] for name in embedding.TYPE_INPUTS if name in prompt}
    inputs = {"inputs_embeds": embedded, "attention_mask": prompt["attention_mask"]}
    has_positions = "position_ids" in parameters_of(speaker_of(model).forward)
    if has_positions:
        inputs["position_ids"] = first_positions(model, prompt)
    try:
        error = (step(**inputs, **types)["logits"][:, -1] - wanted).nan_to_num(0).abs().max()
        reads_tokens = bool(error > TOLERANCE * wanted.nan_to_num(0, 0, 0).abs().max())
    except (RuntimeError, ValueError) as error:  # it looks for the tokens that the embeddings came from
        if is_out_of_memory(error):
            raise
        reads_tokens = True
    if reads_tokens:
        inputs["input_ids"] = prompt["input_ids"]
    results = step(**inputs)
    type_inputs = [
        name for name in types if not step(**inputs, **{name: types[name]})["logits"].equal(results["logits"])
    ]
    return Chain(model, uses, caching.emptied(caching.as_past(results)), has_positions, type_inputs, reads_tokens)


def _recorder(forward: caching.Forward, calls: list[Sample]) -> Runner:
    def run(sample: Sample) -> object:
        calls.append(sample)
        return forward(**nested(sample))

    return FunctionRunner(run)
