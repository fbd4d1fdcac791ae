"""The rule for `zip`, whose branches may differ in length and in order."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfinspect.private.data_private import Stage
from tfinspect.private.tf_private import Tensor
from tfinspect.samples.pipeline import facts, names
from tfinspect.samples.pipeline.rules.need import Need
from tfinspect.samples.pipeline.rules.unread import BY_CHANCE, has_records
from tfinspect.samples.pipeline.tagged import Dataset, Tagged, unconverted


def rebuild_zip(stage: Stage, need: Need) -> Tagged:
    inputs = stage.inputs
    named = [at for at, branch in enumerate(inputs) if has_records(branch)] or [
        min(range(len(inputs)), key=lambda at: _tells_least(inputs[at]))
    ]
    # In training, a branch that is shuffled or goes round and round can bring any of its records.
    is_read_once = facts.is_endless(stage) and not need.counted
    whole = [at for at in named if is_read_once or facts.is_scrambled(inputs[at])]
    branches = [
        need.rebuilt(one, counted=need.counted or at not in whole) for at, one in enumerate(inputs)
    ]
    datasets, own = [branch.dataset for branch in branches], [branches[at] for at in named]
    # Those that end, so that a plain zip could stop before the branches in `whole` are through.
    ending = [
        at
        for at, one in enumerate(inputs)
        if (at in whole and not need.counted) or not facts.is_endless(one)
    ]
    lengths = {facts.length(datasets[at]) for at in ending}
    is_uneven = whole and len(ending) > 1 and (len(lengths) > 1 or None in lengths)
    unread = [sentence for branch in own for sentence in branch.unread]
    if is_uneven and not facts.has(stage, "generator") and set(whole) <= set(ending):
        # If one of those ends in training too, no other branch is read any further there.
        go_round = all(facts.is_endless(inputs[at]) for at in whole)
        others = [at for at in ending if at not in whole] if go_round else []
        zipped = _zip_to_the_end(datasets, whole, others)
    else:
        zipped = Dataset.zip(tuple(datasets))
        unread += [BY_CHANCE.format("zip")] if is_uneven else []

    def repack(*pairs: Any) -> Any:
        element = tf.nest.pack_sequence_as(stage.setting("datasets"), [pair[1] for pair in pairs])
        tags = {key: tag for own_tags, _ in pairs for key, tag in own_tags.items()}
        return tags | pairs[named[0]][0], element

    chains = tuple(chain for branch in branches for chain in branch.chains)
    return replace(
        own[0],
        dataset=zipped.map(unconverted(repack)),
        positions=tuple(dict.fromkeys(key for branch in own for key in branch.positions)),
        namer=names.of_zip([branch.namer for branch in own]) if own[1:] else own[0].namer,
        chains=chains,
        ends_in_chain=False,
        is_complete=all(branch.is_complete for branch in branches),
        filler=None if is_uneven else own[0].filler,
        doubt=next((branch.doubt for branch in own if branch.doubt), None),
        notes=tuple(sentence for branch in own for sentence in branch.notes),
        unread=tuple(unread),
    )


def _tells_least(branch: Stage) -> tuple[bool, bool]:
    """Orders branches without records: a range names a row best, and a constant worst."""
    return facts.is_constant(branch), facts.has(branch, "random") or branch.is_counter


def _zip_to_the_end(datasets: list[Dataset], whole: list[int], others: list[int]) -> Dataset:
    """Zip until every branch in `whole` is through, and the shortest of `others`.

    A branch that ends before then begins again.
    """

    def with_first_pass(dataset: Dataset) -> Dataset:
        first = Dataset.zip((Dataset.from_tensors(True).repeat(), dataset))
        later = Dataset.zip((Dataset.from_tensors(False).repeat(), dataset.repeat()))
        return first.concatenate(later)

    def goes_on(*pairs: Any) -> Tensor:
        waiting = [pairs[at][0] for at in whole]
        if others:
            waiting.append(tf.reduce_all([pairs[at][0] for at in others]))
        return tf.reduce_any(waiting)

    zipped = Dataset.zip(tuple(map(with_first_pass, datasets))).take_while(unconverted(goes_on))
    return zipped.map(unconverted(lambda *pairs: tuple(pair[1] for pair in pairs)))
